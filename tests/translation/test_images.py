"""Images on their way to the engine, against transformers' own loader and processor."""

import functools
import socket
import struct
import textwrap
import zlib
from dataclasses import replace

import numpy as np
import pytest
from batchyard.protocol.errors import RequestError
from batchyard.settings import Settings
from batchyard.translation import Order, Translator, image_files
from PIL import Image, ImageFile
from support.image_files import b64, model_of, picture_server, saved, shown, url, user, whole_processor
from support.sighted import asking, drawing, plain_inputs, sighted_model
from support.translating import CHAT, Desk
from transformers.image_utils import load_image

QUESTIONS = {"cat": {"type": "score", "instructions": "Is it like <b>?", "criteria": ["no", "yes"]}}


@functools.cache
def translator(family="idefics3", **settings):
    return Translator("eyes", *model_of(family), max_n=1, settings=Settings(**settings))


def prepared(*parts, by=None, scope="owner", **body):
    return (by or translator()).prepare(CHAT, {"messages": [user(*parts)], **body}, 0, scope)


def refusal(*parts, **options):
    with pytest.raises(RequestError) as raised:
        prepared(*parts, **options)
    return raised.value


def turned(orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[274] = orientation
    return saved(1, kind, exif=exif)


def see_through(mode):
    image = drawing(1).convert(mode)
    image.putalpha(drawing(2).convert("L"))
    return saved(image)


FILES = {
    **{kind: saved(1, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")},
    **{f"turned {number}": turned(number) for number in range(2, 9)},
    **{f"turned {kind}": turned(6, kind) for kind in ("PNG", "WEBP", "TIFF", "AVIF")},
    **{mode: see_through(mode) for mode in ("RGBA", "LA")},
    **{mode: saved(drawing(1).convert(mode)) for mode in ("1", "L", "P")},
    "a clear colour": saved(drawing(1).convert("P"), transparency=0),
    "16 bits": saved(drawing(1).convert("L").convert("I;16")),
    "CMYK": saved(drawing(1).convert("CMYK"), "JPEG"),
    "CMYK TIFF": saved(drawing(1).convert("CMYK"), "TIFF"),
    "progressive": saved(1, "JPEG", progressive=True),
    "with a preview": saved(1, "MPO", save_all=True, append_images=[drawing(2).copy()]),
    "animated": saved(1, "GIF", save_all=True, append_images=[drawing(2).copy()]),
    "pages": saved(1, "TIFF", save_all=True, append_images=[drawing(2).copy()]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_transformers_reads_it(name):
    ours = prepared(shown(FILES[name]))
    theirs = prepared(shown(saved(load_image(url(FILES[name])))))
    [[mine], [expected]] = (each.requests[0].images for each in (ours, theirs))
    assert np.array_equal(mine.arrays["pixel_values"], expected.arrays["pixel_values"])
    assert [each.code for each in ours.remarks] == ["first_frame_only"] * (name in ("animated", "pages"))


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_chats_and_responses_have_the_processors_tokens(family):
    by, wide = translator(family), drawing(2, (120, 40))
    expected = plain_inputs(sighted_model(family), asking("Is\n", drawing(1), "\nlike", wide))["input_ids"][0]
    [chat] = prepared("Is\n", shown(1), "\nlike", shown(saved(wide)), by=by).requests
    parts = [
        {"type": "input_text", "text": "Is\n"},
        {"type": "input_image", "image_url": url(1), "detail": "auto"},
        {"type": "input_text", "text": "\nlike"},
        {"type": "input_image", "image_url": url(saved(wide))},
    ]
    [response] = by.prepare("/v1/responses", {"input": [user(*parts)]}, 0, "owner").requests
    assert list(chat.token_ids) == expected.tolist()
    assert (response.token_ids, response.images) == (chat.token_ids, chat.images)
    assert len(set(chat.images)) == 2


OWN_TEMPLATE = (
    "{% for part in state.photo + state.note + question.instructions %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|start|>"
)


@pytest.mark.parametrize("config", [{}, {"chat_template": OWN_TEMPLATE}, {"sanitize_control_tokens": False}])
def test_a_decision_has_the_prompt_that_transformers_writes(config):
    from transformers.decision import DecisionConfig

    info, files = model_of("gemma3")
    by = Translator("eyes", replace(info, decision=config), files, max_n=1)
    assets = {"<a>": {"type": "image", "format": "png", "data_base64": b64(1)}, "<b>": url(2), "<c>": b64(3)}
    body = {"state": {"photo": "<a>", "note": "<|end|>\n<a>"}, "questions": QUESTIONS, "assets": assets}
    [(expected, _)] = DecisionConfig(**config).prepare_inputs(body, whole_processor("gemma3"))
    ours = by.prepare("/v1/systemone", body, 0, "owner")
    [request] = ours.requests
    assert list(request.token_ids) == expected["input_ids"][0].tolist()
    assert request.images == prepared(*map(shown, (1, 1, 2)), by=by).requests[0].images
    assert [(each.code, "'<c>'" in each.message) for each in ours.remarks] == [("unused_asset", True)]


def claiming(width, height):
    """A PNG whose header has this size, and which has no pixels to match."""
    data = saved(1)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


@pytest.mark.parametrize(
    ("parts", "code", "words"),
    [
        ([shown(claiming(9000, 9000))], "image_too_large", "9,000 by 9,000 pixels"),
        ([shown(claiming(60_000, 60_000))], "image_too_large", "BATCHYARD_MAX_IMAGE_PIXELS"),
        ([shown(40)] * 33, "too_many_images", "33 images"),
        ([shown(b"%PDF-1.7 and more")], "unsupported_image", "%PDF"),
        ([shown(b"<svg/>")], "unsupported_image", "convert it"),
        ([shown(saved(1, "EPS"))], "unsupported_image", "unknown"),
        ([shown(b"")], "unsupported_image", "empty"),
        ([shown(saved(1)[:20])], "invalid_image", "PNG file is damaged"),
        ([shown("data:image/png;base64,iVBOR")], "invalid_image", "base64"),
        ([shown("cat.png")], "invalid_image", "reads no path"),
        ([shown("file:///cat.png")], "invalid_image", "reads no path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_decoding(parts, code, words, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    error = refusal(*parts)
    assert error.code == code and words in error.message


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_cut_file_fails_its_own_row_only(kind):
    cut = FILES[kind][: len(FILES[kind]) * 3 // 4]
    rows = [[shown(1)], [shown(1), shown(cut)], ["Only text"]]
    good, bad, text = translator().prepare_all(
        [Order(CHAT, {"messages": [user(*row)]}, 0, "") for row in rows]
    )
    assert (len(good.requests[0].images), text.requests[0].images) == (1, ())
    assert bad.code == "invalid_image" and bad.message.startswith(f"image 2: the {kind} file is damaged")


def test_base64_may_be_wrapped_unpadded_or_in_the_alphabet_for_urls():
    text = b64(FILES["JPEG"])
    spelled = [text, text.rstrip("="), textwrap.fill(text, 76), text.replace("/", "_").replace("+", "-")]
    assert (
        len(set(prepared(*(shown(f"data:image/jpg;base64,{each}") for each in spelled)).requests[0].images))
        == 1
    )


def test_a_path_to_a_real_picture_is_not_read(tmp_path):
    (path := tmp_path / "cat.png").write_bytes(saved(1))
    assert all("reads no path" in refusal(shown(name)).message for name in (str(path), path.as_uri()))
    with pytest.raises(RequestError, match="reads no path"):
        body = {"state": "a", "questions": QUESTIONS, "assets": {"a": str(path)}}
        translator().prepare("/v1/systemone", body, 0, "")


def test_an_image_that_rows_share_is_decoded_once_and_never_for_two_owners(monkeypatch):
    decoded, real = [], image_files.decoded
    monkeypatch.setattr(image_files, "decoded", lambda image: decoded.append(1) or real(image))
    orders = [
        Order(CHAT, {"messages": [user(shown(77), text)]}, 0, scope) for scope in "ab" for text in "xyz"
    ]
    pictures = [each.requests[0].images for each in translator().prepare_all(orders)]
    assert (len(decoded), len(set(pictures))) == (2, 2)


def test_truncation_cuts_text_and_never_an_image():
    long = "the river is in the north " * 300
    [request] = prepared(long, shown(1), truncate="left", max_tokens=8).requests
    assert request.token_ids.count(model_of("idefics3")[0].image_token_id) == request.images[0].tokens
    assert "would cut an image" in refusal(shown(1), long, truncate="left", max_tokens=8).message
    body = {"state": f"<a> {long}", "questions": QUESTIONS, "assets": {"<a>": url(1)}}
    assert translator().prepare("/v1/systemone", body | {"truncate": "right"}, 0, "").requests[0].images
    with pytest.raises(RequestError, match="would cut an image"):
        translator().prepare("/v1/systemone", body | {"truncate": "left"}, 0, "")


def test_an_image_survives_our_guide_to_tools_and_a_low_detail_is_owned_up_to():
    tools = [{"type": "function", "function": {"name": "look"}}]
    found = prepared({"type": "image_url", "image_url": {"url": url(1), "detail": "low"}}, tools=tools)
    assert (len(found.requests[0].images), [each.code for each in found.remarks]) == (1, ["detail_unused"])


@pytest.mark.parametrize(
    ("desk", "endpoint", "body"),
    [
        ({}, CHAT, {"messages": [user(shown(1))]}),
        ({}, "/v1/systemone", {"state": "a", "questions": QUESTIONS, "assets": {"a": url(1)}}),
        ({"kind": "reward"}, "/v1/rewards", {"prompt": [user(shown(1), "Q")], "responses": ["A"]}),
        (
            {"kind": "reward", "template": None},
            "/v1/rewards",
            {"prompt": [user(shown(1))], "responses": ["A"]},
        ),
    ],
)
def test_a_text_model_says_that_it_takes_no_images(desk, endpoint, body):
    with pytest.raises(RequestError, match='"tiny" takes no images'):
        Desk(**desk).prepare(endpoint, **body)


@pytest.fixture
def web(monkeypatch):
    """A server of the test's own, to which every name leads."""
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *more, **given: real("127.0.0.1", *more, **given))
    with picture_server() as found:
        yield found


@pytest.mark.parametrize(
    ("settings", "host", "words"),
    [
        ({"image_hosts": "127.0.0.1"}, "127.0.0.1", None),
        ({"image_hosts": "localhost"}, "localhost", None),
        ({"image_hosts": "*.Pictures.test,127.0.0.0/8"}, "a.pictures.test", None),
        ({"image_hosts": "pictures.test", "webhook_allow": "127.0.0.1"}, "PICTURES.test", None),
        ({}, "127.0.0.1", "list the host in BATCHYARD_IMAGE_HOSTS"),
        ({"webhook_allow": "127.0.0.1"}, "127.0.0.1", "list the host"),
        ({"image_hosts": "*.pictures.test,127.0.0.1"}, "otherpictures.test", "list the host"),
        ({"image_hosts": "pictures.test,127.0.0.1"}, "pictures.test@other.test", "from other.test"),
        ({"image_hosts": "pictures.test"}, "pictures.test", "not a public address"),
        ({"image_hosts": "*"}, "127.0.0.1", "not a public address"),
    ],
)
def test_only_a_listed_host_with_an_allowed_address_is_asked(web, settings, host, words):
    (port, asked), by = web, translator(**settings)
    part = shown(f"http://{host}:{port}/5")
    if words is None:
        assert prepared(part, part, by=by).requests[0].images == prepared(shown(5)).requests[0].images * 2
    else:
        assert words in refusal(part, by=by).message
    assert asked == ["/5"] * (words is None)


def test_a_fetch_is_held_to_its_limits_and_a_redirect_to_the_list(web):
    (port, asked), by = web, translator(image_hosts="127.0.0.1", max_line_bytes=200_000)

    def at(path):
        return shown(f"http://127.0.0.1:{port}/{path}")

    assert prepared(at("to?/5"), by=by).requests[0].images == prepared(shown(5)).requests[0].images
    assert "no image from other.test" in refusal(at(f"to?http://other.test:{port}/6"), by=by).message
    assert "/6" not in asked
    assert "more than 3 times" in refusal(at("circle"), by=by).message
    assert refusal(at("missing?signature=secret"), by=by).message == "image 1: 127.0.0.1 answered 404"
    assert refusal(at("endless"), by=by).code == "image_too_large"
    hasty = translator(image_hosts="127.0.0.1", image_timeout_seconds=0.3)
    assert "within 0.3 seconds" in refusal(at("dripping"), by=hasty).message
