"""llama-cpp-python 0.3.38."""

from dataclasses import replace

from endmark.contract.terms import GENERATORS, Kind
from endmark.profiles.llama_cpp import read_as_library
from endmark.profiles.profile import Profile, View
from endmark.read.gguf import keys
from endmark.read.reading import Reading


def _read(reading: Reading, kind: Kind) -> View:
    view = read_as_library(reading, kind)._replace(has_own_jinja=False)
    # `create_chat_completion` adds nothing to what the template writes.
    applied = replace(view.applied, chat_adds=(), chat_strips=())
    if kind in GENERATORS and view.loaded and (separator := view.loaded.slot(keys.SEP)):
        # `Llama._create_completion` appends the separator whenever there is one.
        return view._replace(applied=replace(applied, suffix=separator), suffix_key=keys.SEP)
    return view._replace(applied=applied)


PROFILE = Profile(name="llama-cpp-python", read=_read)
