"""llama-cpp-python 0.3.38."""

from dataclasses import replace

from endmark.contract.values import GENERATORS, Kind
from endmark.engines.llama_cpp.profiles import read_as_library
from endmark.engines.profile import Profile, View
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import LoadedModel


def _read(loaded: LoadedModel, kind: Kind) -> View:
    view = read_as_library(loaded, kind)._replace(has_own_jinja=False)
    # `create_chat_completion` adds nothing to what the template writes.
    applied = replace(view.applied, chat_adds=(), chat_strips=())
    if kind in GENERATORS and view.llama_vocab and (separator := view.llama_vocab.slot(keys.SEP)):
        # `Llama._create_completion` appends the separator whenever there is one.
        return view._replace(applied=replace(applied, suffix=separator), suffix_key=keys.SEP)
    return view._replace(applied=applied)


PROFILE = Profile(name="llama-cpp-python", read=_read)
