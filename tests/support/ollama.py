"""An Ollama store, as `ollama create` leaves it."""

import hashlib
import json

from support.sources import write_json

GO_CHATML = """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
<|im_start|>{{ .Role }}
{{ .Content }}{{ if not (and $last (eq .Role "assistant")) }}<|fertig|>
{{ end }}
{{- if and $last (ne .Role "assistant") }}<|im_start|>assistant
{{ end }}
{{- end }}"""


def write_ollama_model(store, name, model, tree="manifests/registry.ollama.ai/library", config=None, **layers):
    (store / "blobs").mkdir(parents=True, exist_ok=True)

    def blob(kind, content):
        data = (
            content
            if isinstance(content, bytes)
            else (content if isinstance(content, str) else json.dumps(content)).encode()
        )
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    layers = {"model": model.write(store / "scratch").read_bytes()} | layers
    manifest = {"config": blob("config", config or {}), "layers": [blob(*layer) for layer in layers.items()]}
    write_json(store / tree / name / "latest", manifest)
