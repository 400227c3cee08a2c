"""The text on which next-token distributions are compared."""

from itertools import count

# About 650 tokens. Text that is hard to predict shows a fault best, so the sentences repeat only after that.
_SENTENCES = (
    "The ferry to Skerrow Island leaves the north pier at twenty past six, unless the harbour master has shut it.",
    "Its captain keeps a green notebook, in which she records the wind, the tide and the number of bicycles on deck.",
    "In the winter of 1987 a storm carried away the lighthouse railing, and a farmer found it among his turnips.",
    "Most passengers come for the puffins, which nest on the western cliffs from April until the middle of August.",
    "The only shop sells rope, stamps, tinned peaches and a heavy brown cake that the baker refuses to name.",
    "A schoolteacher once measured the island with a borrowed chain, and made it exactly 4,312 paces around.",
    "Fresh water comes from a spring behind the chapel, and runs through copper pipes to nineteen houses.",
    "When fog settles over the sound, an iron bell is rung three times every quarter of an hour.",
    "The sheep graze on seaweed at low tide, so their wool is coarse and smells faintly of iodine.",
    "Nobody remembers who planted the single pear tree, but every autumn its fruit is shared out by lottery.",
    "Visitors who miss the last boat may sleep in the old salt store, where blankets hang from wooden pegs.",
    "Letters are sorted on the crossing by a retired violinist, who knows each family by its handwriting.",
    "Last spring the council proposed a bridge, and the captain read the plans aloud from her green notebook.",
    "The farmer objected first, because the road would cut straight through the field where he grows his turnips.",
    "Then the baker asked who would still buy her cake, if anyone could drive to the mainland in ten minutes.",
    "An engineer explained that the piers would stand well clear of the western cliffs and the nesting puffins.",
    "He had brought a model made of matchsticks, which the children of the school examined with great suspicion.",
    "Their teacher pointed out that his map gave the wrong size for the island, by nearly two hundred paces.",
    "The meeting moved from the chapel to the salt store, since the roof had begun to leak over the organ.",
    "By midnight the fog was so thick that the bell never stopped, and the engineer had missed the last boat.",
    "He was given two blankets, a tin of peaches and the first pear of the year, though he held no lottery ticket.",
    "In the morning he walked round the shore with the borrowed chain, and the sheep followed him all the way.",
    "His report reached the council in November, and the violinist recognised the handwriting on the envelope.",
    "It advised them to repair the lighthouse railing, renew the copper pipes and buy a slightly larger ferry.",
    "The new boat was launched on a wet Tuesday, with room for forty passengers and a dozen more bicycles.",
    "It still leaves the north pier at twenty past six, and the harbour master still frowns at the weather.",
    "Every August the engineer comes back to Skerrow, and stays in the smallest of the nineteen houses.",
    "He has asked many times what the brown cake is called, but the baker only smiles and cuts another slice.",
    "On the way home the engine hums, the gulls fall behind, and the mainland rises slowly out of the haze.",
)


def long_text(words: int) -> str:
    """At least this many words. The number of sentences is prime, so each pass has all of them, in a new order."""
    sentences: list[str] = []
    for index in count():
        step = index // len(_SENTENCES) % (len(_SENTENCES) - 1) + 1
        sentences.append(_SENTENCES[index * step % len(_SENTENCES)])
        if (words := words - len(sentences[-1].split())) <= 0:
            break
    return " ".join(sentences)
