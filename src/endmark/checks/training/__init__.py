"""Holds training rows against what an engine will send to the model and stop on.

rows.py        a row, as text and as the trainer's ids and labels
serving.py     what the chosen engines send and stop on, as patterns to look for in a row
faults.py      what is wrong with one row
survey.py      counts the faults of many rows, in constant memory
rules.py       the findings
setup.py       the model as the start of a fine-tune
"""
