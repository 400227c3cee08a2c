"""The template of an Ollama model, and the one that `fix` writes for it."""

import pytest

import endmark
from endmark.formats.template.chats import ONE_TURN
from endmark.formats.template.render import render_go_probes
from support.bench import found
from support.command import run
from support.headers import CONTENT, Model, chatml, healthy_chat
from support.ollama import GO_CHATML, LATER, write_ollama_model
from support.templates import HARMONY

GO = GO_CHATML.replace("fertig", "im_end")
MISSING, LOSES_TOOLS = {"template-missing": "error"}, {"template-ignores-tools": "warning"}
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nI am Smol.<|im_end|>\n{% endif %}"


def without_tools(lead="", **changes):
    return healthy_chat(template=chatml(lead=lead, body=CONTENT), **changes)


@pytest.fixture
def package(bench, monkeypatch):
    def package(model, engine="ollama", **layers):
        write_ollama_model(bench.folder / "store", "m", model, **layers)
        return found(endmark.check("ollama:m", engines=[engine]), "error", "warning")

    monkeypatch.setenv("OLLAMA_MODELS", str(bench.folder / "store"))
    return package


def modelfile(bench, **options):
    """Its TEMPLATE, and its lines after that."""
    assert endmark.fix("ollama:m", output=bench.folder / "out.gguf", force=True, **options).after.ok
    text = (bench.folder / "out.Modelfile").read_text().partition("\n")[2]
    template, rest = text.split('"""', 2)[1:] if text.startswith("TEMPLATE") else (None, text)
    return template, rest.strip().splitlines()


@pytest.mark.parametrize(
    ("layers", "rule"),
    [
        ({}, "template-missing"),
        ({"template": "{{ .Prompt }}"}, "template-missing"),
        ({"template": GO_CHATML}, "marker-absent"),
    ],
)
def test_a_template_without_the_models_special_tokens_is_replaced(bench, package, layers, rule):
    model = without_tools(DEFAULT_SYSTEM)
    assert package(model, license="Free", **layers) == {rule: "error"}
    template, rest = modelfile(bench)
    assert (rest, package(model, template=template)) == (["LICENSE Free"], {})
    assert endmark.fix("ollama:m").edits == ()


def test_the_releases_are_told_apart(bench, package):
    def by_release(model, **layers):
        return [package(model, engine, **layers) for engine in ("ollama", "ollama@0.24", "ollama@0.30")]

    assert by_release(healthy_chat()) == [MISSING, MISSING, {}]
    assert by_release(healthy_chat(), config=LATER) == [{}, MISSING, {}]
    assert by_release(healthy_chat(), config={"renderer": "built-in"}) == [{}, {}, {}]
    # A later release prefers the GGUF's template only if that can do more.
    assert by_release(healthy_chat(), template=GO) == [LOSES_TOOLS, LOSES_TOOLS, {}]
    assert by_release(healthy_chat(), template="{{ .Prompt }}") == [MISSING, MISSING, {}]
    assert by_release(without_tools(), template="{{ .Prompt }}") == [MISSING] * 3
    assert modelfile(bench, engines=["ollama@0.30"]) == (None, [])


def test_a_gguf_by_itself_has_no_template_for_ollama_yet(bench):
    skipped = endmark.check(model := bench.file(healthy_chat()), engines=["ollama"]).skipped
    assert any("Modelfile's TEMPLATE" in each.reason for each in skipped)
    assert not any("Modelfile" in each.reason for each in endmark.check(model, engines=["ollama@0.30"]).skipped)


def test_a_go_template_that_loses_tools(package):
    with_tools = "{{ range .Tools }}{{ . }}{{ end }}" + GO
    assert package(healthy_chat(), template=with_tools, engine="ollama@0.24") == LOSES_TOOLS
    whole = with_tools.replace(
        "{{ .Content }}", "{{ .Content }}{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }}"
    )
    assert (package(healthy_chat(), template=whole), package(without_tools(), template=GO)) == ({}, {})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ loop.index }}" + CONTENT, "for the chat [system, user, assistant, user]"),
        ("{{ 'Later: ' if loop.index > 4 }}" + CONTENT, "for the chat [user, assistant, user, assistant, user]"),
        (CONTENT * 2, "the GGUF's template does not write each message of [user] exactly once"),
    ],
)
def test_a_template_that_go_cannot_follow_is_not_written(bench, package, body, cause):
    assert package(healthy_chat(template=chatml(body=body))) == MISSING
    result = run("fix", "ollama:m", "-o", bench.folder / "out.gguf")
    assert (result.returncode, f"cannot write the TEMPLATE, because {cause}" in result.stdout) == (1, True)
    assert "TEMPLATE" not in (bench.folder / "out.Modelfile").read_text()


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_prompt_gets_one_bos(bench, package, adds_bos):
    package(without_tools("{{ bos_token }}", bos="<|endoftext|>", add_bos=adds_bos))
    assert modelfile(bench)[0].startswith("<|endoftext|>") != adds_bos


def test_the_templates_text_stays_text(bench, package):
    lead = '{{ .System }}"""\nFROM x <after_system>\u00a0{'
    package(without_tools("{{ '" + lead + "' }}"))
    endmark.fix("ollama:m", output=bench.folder / "out.gguf")
    written = (bench.folder / "out.Modelfile").read_text().partition('TEMPLATE """')[2].removesuffix('"""\n')
    assert ('"""\n' in written, render_go_probes(written).chats[ONE_TURN].startswith(lead)) == (False, True)


@pytest.mark.parametrize(
    ("layout", "works"), [("%d %b %Y", True), ("%B %d, %Y", True), ("%Y-%m-%d", True), ("%A", False)]
)
def test_todays_date_is_never_written_as_a_fixed_one(package, layout, works):
    package(without_tools(f"{{{{ strftime_now('{layout}') }}}}"))
    assert endmark.fix("ollama:m").after.ok == works


def test_what_it_renders_is_compared(bench, package):
    assert package(without_tools(), template=GO, system="Be brief.") == {}
    assert package(Model("<e>", eos="<e>"), template="{{ .Prompt }}") == {}
    assert package(without_tools(), template=GO.replace("{{ .Role }}", "{{ .Role }} ")) == {
        "template-differs": "warning"
    }
    assert endmark.fix("ollama:m").edits == ()
    assert package(without_tools(), template=modelfile(bench, template="gguf")[0]) == {}


def test_a_chosen_template_becomes_the_modelfiles_too(bench, package):
    package(without_tools(), template=GO)
    (file := bench.folder / "mine.jinja").write_text(chatml(lead=DEFAULT_SYSTEM))
    assert "I am Smol." in modelfile(bench, template=file)[0]


def test_a_system_layer_that_displaces_the_templates_own(package):
    assert package(without_tools(DEFAULT_SYSTEM), config=LATER, system="I am Smol.") == {}
    assert package(without_tools(DEFAULT_SYSTEM), config=LATER, system="Other.") == {"template-differs": "warning"}
    assert endmark.check("ollama:m").findings[0].cure == "if that is not on purpose, leave SYSTEM out"


def test_advice_after_a_repair_names_the_model_in_ollama(bench, package):
    package(without_tools(DEFAULT_SYSTEM), template=GO)
    assert "endmark fix ollama:m --template gguf" in run("fix", "ollama:m", "-o", bench.folder / "out.gguf").stdout
    assert "name it as ollama:NAME" in run("fix", bench.folder / "out.gguf", "--template", "gguf").stderr


def test_stop_parameters_before_the_answer(bench, package):
    model = Model("<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", eos="<|return|>", template=HARMONY)
    built_in = {"config": {"renderer": "harmony"}}
    assert package(model, params={"stop": ["<|return|>", "User:"]}, **built_in) == {}
    assert package(model, params={"stop": ["<|start|>", "<|message|>", "User:"]}, **built_in) == {
        "stop-mid-turn": "error"
    }
    assert modelfile(bench) == (None, ["RENDERER harmony", "PARAMETER stop User:"])
    assert package(healthy_chat(), params={"stop": ["<|im_start|>", "<|im_end|>"]}, **built_in) == {}
