"""An Ollama store, as `ollama create` leaves it."""

import hashlib
import json

from support.sources import write_json

# A config for Ollama 0.30 or later, which runs the GGUF's chat template where there is no other.
LATER = {"requires": "0.30.0"}
GO_CHATML = """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
<|im_start|>{{ .Role }}
{{ .Content }}{{ if not (and $last (eq .Role "assistant")) }}<|fertig|>
{{ end }}
{{- if and $last (ne .Role "assistant") }}<|im_start|>assistant
{{ end }}
{{- end }}"""


# Like DeepSeek-V3.1's template, it has braces within a raw string, no end-of-turn token after the last answer, and a
# thinking tag in the generation prompt.
GO_QUOTED_BRACES = """{{ .System }}
{{- if .Tools }}{{ range .Tools }}{{ .Function.Name }} takes
{{ range $name, $_ := .Function.Parameters.Properties }}{{ $name }}{{ end }}{{ end }}
Call so: <｜calls｜>name<｜sep｜>arguments{{ `{{further_calls}}` }}<｜calls▁end｜>
{{- end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1}}
{{- if eq .Role "user" }}<｜User｜>{{ .Content }}
{{- else if eq .Role "tool" }}<｜output｜>{{ .Content }}<｜output▁end｜>
{{- else if eq .Role "assistant" }}<｜Assistant｜>
{{- if and $.IsThinkSet $last .Thinking }}<think>{{ .Thinking }}</think>{{ end }}
{{- range .ToolCalls }}<｜calls｜>{{ .Function.Name }}<｜sep｜>{{ .Function.Arguments }}<｜calls▁end｜>
{{- else }}{{ .Content }}{{ end }}
{{- if not $last }}<｜fertig｜>{{ end }}
{{- end }}
{{- if and $last (ne .Role "assistant") }}<｜Assistant｜>{{ if $.Think }}<think>{{ else }}</think>{{ end }}{{ end }}
{{- end }}"""

# What Go does and a naive translation does not, with Ollama's own output for a question and its answer.
GO_CONSTRUCTS = {
    '{{ "}}" }}{{ `{{a}}` }}{{/* {{ */}} {{- /* " */ -}} \n{{ -1 }}': "}}{{a}}-1",
    '{{ if eq (index .Messages 0).Role "user" }}yes{{ end }}': "yes",
    "{{ range $i, $_ := .Messages }}{{ range $i, $_ := $.Messages }}{{ end }}{{ $i }}{{ end }}": "01",
    "{{ $n := 1 }}{{ if true }}{{ $n := 2 }}{{ end }}{{ $n }}{{ range .Messages }}{{ $n = 3 }}{{ end }}{{ $n }}": "13",
    "{{ range .Messages }}{{ with .Role }}{{ . }}{{ break }}{{ end }}{{ end }}": "user",
    "{{ range .Messages }}{{ with .Thinking }}a{{ else with .Role }}{{ . }}{{ end }}{{ end }}": "userassistant",
    '{{ range .Messages }}{{ if ne .Thinking "" }}a{{ else if $r := .Role }}{{ len $r }}{{ end }}{{ end }}': "49",
    '{{ printf "%q %d" "a" 2 }}{{ len (slice .Messages) }}': '"a" 22',
}
GO_CONTENTS = "{{ range .Messages }}{{ .Content }}{{ end }}|"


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
