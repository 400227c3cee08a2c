"""GGUFs on the hub and at URLs, with the real clients against servers on loopback."""

import ssl
import sys
import time

import gguf
import huggingface_hub
import pytest

import endmark
from endmark.locate import deadlines
from endmark.locate.hub_models import file_for_tag
from endmark.locate.hub_names import HubName, parse_address
from support.command import assert_refused, require_program, run, run_json
from support.headers import NORMAL, changed_keys, healthy_chat, never_stops, read_tensors, write_other, write_split
from support.hub import OLD_COMMIT, Hub, LoopbackServer, no_authorities, ranged


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A header of several ranges, and 4 MB of tensors."""
    model = never_stops(tensors={"a": (1024, 1024)})
    model.tokens += [f"word{number}".ljust(4000, "s") for number in range(300)]
    model.types += [NORMAL] * 300
    return model.write(tmp_path_factory.mktemp("large") / "m-Q4_K_M.gguf")


@pytest.fixture
def hub(tmp_path, large):
    folder = tmp_path / "repo"
    (folder / "BF16").mkdir(parents=True)
    (folder / large.name).write_bytes(large.read_bytes())
    healthy_chat().write(folder / "m-Q4_K.gguf")
    write_other(folder / "mmproj-Q4_K_M.gguf", "clip")
    write_split(never_stops(), folder / "BF16" / "m-BF16.gguf")
    with Hub(tmp_path / "home") as hub:
        hub.publish("org/repo", folder)
        healthy_chat().write(folder / large.name)
        hub.publish("org/repo", folder, OLD_COMMIT)
        yield hub


def status(hub, *arguments, **env):
    return run("check", *arguments, env=hub.env | env).returncode


def test_names(hub):
    assert (status(hub, "org/repo:q4_k_m"), status(hub, "org/repo:Q4_K"), status(hub, "org/repo:BF16")) == (1, 0, 1)
    assert status(hub, "org/repo/m-Q4_K_M.gguf", "--revision", "v1") == 0
    assert status(hub, f"{hub.url}/org/repo/blob/v1/m-Q4_K_M.gguf") == 0
    assert len(run_json("check", "org/repo", env=hub.env)["models"]) == 4
    assert run_json("show", "org/repo", env=hub.env)["model"] == "org/repo/m-Q4_K_M.gguf"
    assert_refused(run("check", "org/repo:Q9", env=hub.env), "m-Q4_K.gguf")
    assert_refused(run("check", "hf.co/org/repo/tree/main/Q9", env=hub.env), "no GGUF files in Q9")
    assert_refused(run("check", "org/repo/x.gguf", env=hub.env), "no file x.gguf")
    assert_refused(run("fix", "org/repo:Q4_K_M", "--in-place", env=hub.env), "-o fixed.gguf")


@pytest.mark.parametrize("site", ["hf.co", "huggingface.co", "https://www.huggingface.co", "https://mirror.test/hf"])
@pytest.mark.parametrize(
    ("rest", "meant"),
    [
        ("", {}),
        ("/?library=gguf#files", {}),
        (":Q8_0", {"tag": "Q8_0"}),
        ("/tree/main", {"revision": "main"}),
        ("/tree/refs%2Fpr%2F3/BF16/", {"revision": "refs/pr/3", "folder": "BF16"}),
        ("?show_file_info=BF16%2Fm.gguf&local-app=ollama", {"file": "BF16/m.gguf"}),
        ("/tree/v1?show_file_info=m.gguf", {"revision": "v1", "file": "m.gguf"}),
        ("?show_file_info=model.safetensors", {}),
        ("/blob/v1/config.json", {"revision": "v1"}),
        ("/resolve/refs/pr/3/a%20b.gguf?download=true", {"revision": "refs/pr/3", "file": "a b.gguf"}),
    ],
)
def test_addresses(monkeypatch, site, rest, meant):
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", "https://mirror.test/hf")
    assert parse_address(f"{site}/org/repo{rest}") == HubName("org/repo", **meant)


@pytest.mark.parametrize(
    "name",
    [
        "https://huggingface.co.example.org/org/repo",
        "https://huggingface.co@example.org/org/repo",
        "https://huggingface.co/datasets/org/repo/resolve/main/m.gguf",
        "hf://datasets/org/repo/m.gguf",
        "ftp://hf.co/org/repo",
    ],
)
def test_urls_that_do_not_name_a_model_on_the_hub(name):
    assert parse_address(name) is None


@pytest.mark.parametrize("under", ["", "/mirrors/hf"])
def test_pasted_names_go_to_the_mirror(hub, under):
    hub.url += under
    names = {
        "hf.co/org/repo:q4_k": "org/repo/m-Q4_K.gguf",
        "hf://org/repo/m-Q4_K.gguf": "org/repo/m-Q4_K.gguf",
        "hf://models/org/repo@v1/m-Q4_K_M.gguf": "org/repo@v1/m-Q4_K_M.gguf",
        "https://huggingface.co/org/repo/tree/main/BF16": "org/repo/BF16/m-BF16-00001-of-00002.gguf",
        f"{hub.url}/org/repo/tree/v1?show_file_info=m-Q4_K.gguf": "org/repo@v1/m-Q4_K.gguf",
    }
    document = run_json("check", *names, env=hub.env | {"HF_ENDPOINT": hub.url})
    assert [entry["model"] for entry in document["models"]] == list(dict.fromkeys(names.values()))


@pytest.mark.parametrize(
    "name", ["hf.co/org/repo:Q4_K_M", "https://huggingface.co/org/repo?show_file_info=m-Q4_K_M.gguf"]
)
def test_a_revision_is_the_models_and_not_the_sources(hub, bench, name):
    hub.publish("org/source", bench.source(healthy_chat(), eos_token="<|im_end|>"))
    assert status(hub, name, "--revision", "v1", "--source", "https://huggingface.co/org/source") == 0


FILES = ["Q3_K/m.gguf", "dflash-m-Q5_0.gguf", "dspark-m-Q5_0.gguf", "eagle3-m-Q5_0.gguf", "imatrix-Q5_0.gguf"]
FILES += ["m-BF16.gguf", "m-IQ4_K.gguf", "m-MTP-Q6_K.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_M.gguf"]
FILES += ["m_Q2_K.gguf", "mmproj-F16.gguf", "mtp-m-Q5_0.gguf"]


@pytest.mark.parametrize(
    ("tag", "picked"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q6_K", "m-MTP-Q6_K.gguf"),
        ("Q2_K", "m_Q2_K.gguf"),
        ("Q3_K", "Q3_K/m.gguf"),
        ("m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("latest", "m-Q4_K_M.gguf"),
        ("Q4_K", None),
        ("F16", None),
        ("Q5_0", None),
    ],
)
def test_tags(tag, picked):
    assert file_for_tag(FILES, tag) == picked


def test_the_default_tag():
    files = ["a-imatrix.gguf", "b-Q2_K.gguf", "c-Q6_K.gguf", "d-Q8_0.gguf", "e-Q4_K_M.gguf"]
    assert [file_for_tag(files[:count], None) for count in (5, 4, 3, 1)] == [files[4], files[3], files[1], None]


def test_the_repositorys_own_name_is_no_tag(hub, tmp_path):
    (tmp_path / "two").mkdir()
    for name in "m-Q2_K", "m-Q8_0", "mtp-m-F16":
        healthy_chat().write(tmp_path / "two" / f"{name}.gguf")
    hub.publish("org/m-Q4_K_M-GGUF", tmp_path / "two")
    assert run_json("show", "org/m-Q4_K_M-GGUF", env=hub.env)["model"].endswith("/m-Q8_0.gguf")
    assert_refused(run("check", "org/m-Q4_K_M-GGUF:F16", env=hub.env), "no model fits the tag F16")


@pytest.fixture
def secure_hub(tmp_path):
    require_program("openssl")
    (tmp_path / "repo").mkdir()
    never_stops().write(tmp_path / "repo" / "m.gguf")
    hub = Hub(tmp_path / "home")
    hub.certificate = hub.use_tls(tmp_path)
    hub.env["HF_ENDPOINT"] = hub.url
    hub.publish("org/repo", tmp_path / "repo")
    with hub:
        yield hub


def test_certificates_that_the_environment_names(secure_hub):
    trusting = {"SSL_CERT_FILE": str(secure_hub.certificate)}
    assert status(secure_hub, "org/repo", **trusting) == 1
    address, env = (
        f"{secure_hub.url}/org/repo/resolve/main/m.gguf",
        secure_hub.env | {"HF_ENDPOINT": "http://127.0.0.1"},
    )
    assert run("check", address, env=env | trusting).returncode == 1
    assert_refused(run("check", address, env=env), "CERTIFICATE_VERIFY_FAILED")
    assert_refused(run("check", address, env=env | {"SSL_CERT_FILE": "absent.pem"}), "trusted certificates")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the store is no file")
def test_certificates_of_the_system(secure_hub, monkeypatch):
    """The hub's client trusts the system's store, where a company puts its own authority, and httpx does not."""
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(secure_hub.certificate))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    address = f"{secure_hub.url}/org/repo/resolve/main/m.gguf"
    assert status(secure_hub, "org/repo", SSL_CERT_DIR="") == 1
    assert status(secure_hub, address, SSL_CERT_DIR="", HF_ENDPOINT="http://127.0.0.1") == 1


def test_certificates_that_a_program_gave_the_hubs_client(secure_hub):
    trust = ssl.create_default_context(cafile=secure_hub.certificate)
    client = type(huggingface_hub.get_session())
    huggingface_hub.set_client_factory(lambda: client(verify=trust))
    try:
        assert status(secure_hub, "org/repo") == 1
    finally:
        huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)


def test_a_check_reads_little_more_than_the_header(hub, large):
    assert status(hub, "org/repo:Q4_K_M") == 1
    assert hub.sent <= 2 * gguf.GGUFReader(large).data_offset + 300_000


def test_fix_downloads_once_and_the_cache_is_used_after(hub, large, tmp_path):
    for name in "a.gguf", "b.gguf":
        assert run("fix", "org/repo:Q4_K_M", "-o", tmp_path / name, env=hub.env).returncode == 0
    assert status(hub, "org/repo:Q4_K_M") == status(hub, "org/repo:Q4_K_M", HF_HUB_OFFLINE="1") == 1
    assert hub.downloads() == [large.name]
    assert changed_keys(large, tmp_path / "b.gguf") == {"eot_token_id": 261}


def test_the_hub_token_is_sent_only_to_the_hub(hub, large):
    hub.gated.add("org/repo")
    with LoopbackServer() as storage:
        storage.answer = lambda request: ranged(request, large.read_bytes())
        hub.send_file = lambda *_: (302, {"Location": f"{storage.url}/blob"}, b"")
        assert_refused(run("check", "org/repo:Q4_K_M", env=hub.env), "401")
        assert status(hub, "org/repo:Q4_K_M", HF_TOKEN="secret") == 1
        assert status(hub, f"{storage.url}/m.gguf", HF_TOKEN="secret") == 1
    assert storage.log and not any("secret" in str(headers) for _, _, headers in storage.log)


@pytest.fixture
def server(large, monkeypatch, tmp_path):
    monkeypatch.setattr(deadlines, "_FIRST_WAIT_SECONDS", 0)
    for name, value in ({"NO_PROXY": "127.0.0.1"} | no_authorities(tmp_path)).items():
        monkeypatch.setenv(name, value)
    with LoopbackServer() as server:
        server.data, server.model = large.read_bytes(), f"{server.url}/m.gguf"
        yield server


def truncated_reply(request, data):
    status, headers, body = ranged(request, data)
    return status, headers | {"Content-Length": len(body)}, body[: len(body) // 2]


@pytest.mark.parametrize(
    "fault",
    [
        lambda *_: (429, {"Retry-After": "0"}, b""),
        lambda *_: (503, {"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}, b""),
        lambda *_: (307, {"Location": "/elsewhere.gguf"}, b""),
        lambda request, data: (200, {"ETag": ranged(request, data)[1]["ETag"]}, data),
        truncated_reply,
    ],
)
def test_transient_failures_are_retried(server, large, tmp_path, fault):
    server.answer = lambda request: (fault if len(server.log) % 2 else ranged)(request, server.data)
    endmark.fix(server.model, output=tmp_path / "out.gguf")
    assert changed_keys(large, tmp_path / "out.gguf") == {"eot_token_id": 261}
    assert read_tensors(tmp_path / "out.gguf") == read_tensors(large)


@pytest.mark.parametrize(("code", "requests"), [(401, 1), (403, 1), (404, 1), (429, 4), (500, 4)])
def test_permanent_failures_are_reported(server, code, requests):
    server.answer = lambda _: (code, {}, b"")
    with pytest.raises(endmark.EndmarkError, match=f"HTTP {code}"):
        endmark.check(server.model)
    assert len(server.log) == requests


def test_secrets_in_an_address_stay_out_of_reports(server):
    server.answer = lambda request: ranged(request, server.data)
    url = server.model.replace("://", "://me:hidden@") + "?v=1&X-Signature=hidden"
    results = run("check", url, "--format", "github"), run("fix", url, "--in-place")
    assert [("v=1" in r.stdout + r.stderr, "hidden" in r.stdout + r.stderr) for r in results] == [(True, False)] * 2


def trickling(head, body, size, pause):
    def answer(request):
        request.wfile.write(head)
        for start in range(0, len(body), size):
            request.wfile.write(body[start : start + size])
            time.sleep(pause)
        raise ConnectionError  # The reply has been written.

    return answer


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: ",
        b"HTTP/1.1 206 OK\r\nContent-Range: bytes 0-99/9999\r\nTransfer-Encoding: chunked\r\n\r\n9;",
    ],
    ids=["the file", "the reply's own header", "the framing"],
)
def test_a_server_that_trickles_bytes_is_given_up(server, monkeypatch, head):
    monkeypatch.setattr(deadlines, "TIMEOUT_SECONDS", 0.3)
    body = server.data if head.endswith(b"\n") else b"x" * 9999
    server.answer = trickling(head, body, 1, 0.01)
    with pytest.raises(endmark.EndmarkError, match="the server is too slow"):
        endmark.check(server.model)


def send_downloads_slowly(hub, data, size, pause):
    answer = hub.answer
    slowly = trickling(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(data), data, size, pause)
    hub.answer = lambda request: (slowly if request.command == "GET" and ".gguf" in request.path else answer)(request)


def fix_from_the_hub(hub, output):
    return run("fix", "org/repo:Q4_K_M", "-o", output, env=hub.env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def test_a_hub_download_that_misses_its_deadline_is_given_up_and_removed(hub, large, tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(deadlines, "_SLOWEST_DOWNLOAD", 1 << 30)
    send_downloads_slowly(hub, large.read_bytes(), 1, 0.01)
    assert_refused(fix_from_the_hub(hub, tmp_path / "out.gguf"), "the server is too slow")
    assert sys.platform == "win32" or not list(tmp_path.rglob("*.*.incomplete"))


def test_the_deadline_of_a_hub_download_grows_with_the_file(hub, large, tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "TIMEOUT_SECONDS", 0.5)
    send_downloads_slowly(hub, large.read_bytes(), 1 << 16, 0.025)  # About 2 seconds in all.
    assert fix_from_the_hub(hub, tmp_path / "out.gguf").returncode == 0


def test_a_steady_download_from_a_url_may_take_longer_than_any_one_deadline(server, large, tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "TIMEOUT_SECONDS", 0.5)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(server.data)
    server.answer = trickling(head, server.data, 1 << 16, 0.015)  # Over a second in all.
    endmark.fix(server.model, output=tmp_path / "out.gguf")
    assert read_tensors(tmp_path / "out.gguf") == read_tensors(large)


def test_a_server_that_never_answers_is_given_up(server, monkeypatch):
    monkeypatch.setattr(deadlines, "TIMEOUT_SECONDS", 0.1)
    server.answer = trickling(b"", b"H", 1, 2)
    with pytest.raises(endmark.EndmarkError, match=r"gave up after 4 attempts|too slow"):
        endmark.check(server.model)


def test_a_redirect_loop(server):
    server.answer = lambda _: (302, {"Location": "/m.gguf"}, b"")
    with pytest.raises(endmark.EndmarkError, match="redirects"):
        endmark.check(server.model)


def test_a_server_that_ignores_ranges_is_asked_once(server):
    server.answer = lambda _: (200, {}, server.data)
    assert (endmark.check(server.model).ok, len(server.log)) == (False, 1)


def test_a_file_that_changes_mid_read(server, tmp_path):
    newer = server.data.replace(b"<|fertig|>", b"<|im_end|>")
    server.answer = lambda request: ranged(request, server.data if len(server.log) == 1 else newer)
    assert endmark.check(server.model).ok
    server.answer = lambda request: ranged(request, server.data, {"ETag": str(len(server.log))})
    with pytest.raises(endmark.EndmarkError, match="changed while"):
        endmark.check(server.model)
