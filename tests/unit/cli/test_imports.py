"""A check must cost less than llama.cpp's load of a vocabulary, and imports are a third of it."""

import sys

import endmark
from support.command import run_anew
from support.headers import healthy_chat

UNWANTED = {"numpy", "tokenizers", "huggingface_hub", "httpx", "psutil", "rich", "pydantic", "asyncio"}


def test_a_check_of_a_local_file_imports_no_heavy_library_and_no_source_reader(tmp_path):
    result = run_anew("check", healthy_chat().write(tmp_path / "m.gguf"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "endmark.checks.run" in imported) == (0, True)
    unwanted = UNWANTED | {"endmark.formats.hf.source", "endmark.api.fixing"}
    assert imported & (unwanted if sys.platform == "linux" else unwanted - {"psutil"}) == set()


def test_the_names_that_are_imported_late_are_listed_and_no_other_is_made_up():
    assert set(endmark.__all__) <= set(dir(endmark))
    assert not hasattr(endmark, "chekc")
