import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quillax.generate.text_stream import TextStream


def streamed(tokens, stops):
    stream, pieces = TextStream(stops), []
    for number, token in enumerate(tokens, 1):
        stream.add(token)
        text, count = stream.release(is_last=stream.is_stopped or number == len(tokens))
        pieces.append(text)
        if stream.is_stopped:
            break
    return pieces, count, stream.is_stopped


@pytest.mark.parametrize(
    ("stop", "pieces", "count", "stopped"),
    [
        ("e two t", ["on", "", ""], 1, True),
        ("tw", ["one", " "], 2, True),
        ("three!", ["one", " two", " three"], 3, False),
        ("one", [""], 0, True),
    ],
)
def test_stops_across_and_inside_tokens(stop, pieces, count, stopped):
    assert streamed([b"one", b" two", b" three"], [stop]) == (pieces, count, stopped)


@settings(max_examples=300)
@given(st.text("ab春🙂", min_size=1), st.text("ab春🙂", min_size=1, max_size=4), st.integers(1, 5))
def test_pieces_join_to_the_text_before_the_stop(text, stop, size):
    content = text.encode()
    pieces, _, stopped = streamed(
        [content[at : at + size] for at in range(0, len(content), size)], [stop]
    )
    assert ("".join(pieces), stopped) == (text.partition(stop)[0], stop in text)
