import pytest

from ray_fallback_provider.planning.notation import (
    NotationError,
    parse_bundles,
    parse_selector,
    show_bundles,
    show_selector,
)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("4x{GPU: 8}", "4 x {GPU: 8}"),
        (' 4 * { "gpu":8 } ', "4 x {GPU: 8}"),
        ("{GPU: 0.5, cpus: 2}", "1 x {CPU: 2, GPU: 0.5}"),
        ("2x{GPU: 1} + {CPU: 2}, {GPU: 1}", "1 x {CPU: 2} + 3 x {GPU: 1}"),
        ("{memory: 64GiB, CPU: 0}", "1 x {memory: 64GiB}"),
        ("{memory: 1GB}", "1 x {memory: 1000000000}"),
        ("{GPU: 1, accelerator_type: A100}", "1 x {GPU: 1, accelerator_type:A100: 0.001}"),
    ],
)
def test_bundles_are_read_and_what_is_shown_reads_back(written, shown):
    assert show_bundles(parse_bundles(written)) == shown
    assert parse_bundles(shown) == parse_bundles(written)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("", "write it like"),
        ("4xGPU:8", "write it like"),
        ("{GPU: 8} +", "write it like"),
        ("0x{GPU: 8}", "from 1 to"),
        ("{}", "asks for nothing"),
        ("{GPU}", "a name and an amount"),
        ("{GPU: many}", "must be a number"),
        ("{GPU: -1}", "from 0.0001"),
        ("{GPU: nan}", "from 0.0001"),
        ("{GPU: 1.5}", "a fraction of one GPU"),
        ("{GPU: 1, gpu: 2}", "appears twice"),
    ],
)
def test_bad_bundles_are_refused_with_a_remedy(written, words):
    with pytest.raises(NotationError, match=words):
        parse_bundles(written)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("k=a", "k=a"),
        ("k = !a", "k=!a"),
        ("k!=a", "k=!a"),
        ("k=in(b, a)", "k=in(a,b)"),
        ("k=!IN(a,b)", "k=!in(a,b)"),
    ],
)
def test_selectors(written, shown):
    assert show_selector(parse_selector([written])) == shown


@pytest.mark.parametrize("written", ["k", "=a", "k=a,b", "k=in(a", "k==a"])
def test_bad_selectors_are_refused(written):
    with pytest.raises(NotationError, match="write key=a"):
        parse_selector([written])
