"""llama-cpp-python 0.3.38."""

from endmark.contract.values import GENERATORS, ChatPrefix, Evidence, Kind, Known
from endmark.engines.llama_cpp.profiles import read
from endmark.engines.profile import EngineView, Profile
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import LoadedModel


def _read(model: LoadedModel, kind: Kind) -> EngineView:
    # `create_chat_completion` adds nothing to what the chat template writes.
    view = read(model, kind, is_server=False).updated({"prefix.chat": ChatPrefix()})
    if kind in GENERATORS and view.llama_vocab and (separator := view.llama_vocab.id_of(keys.SEP)):
        # `Llama._create_completion` appends SEP whenever the file names one.
        suffix = Known(separator, (Evidence("GGUF", keys.SEP, "is set"),))
        return view.updated({"suffix": suffix})._replace(suffix_key=keys.SEP)
    return view


PROFILE = Profile(name="llama-cpp-python", read=_read)
