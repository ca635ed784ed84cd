import json
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import pytest
from helpers import TINY, VARIED
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nago


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_however_an_editor_saved_it(encoding):
    arch = VARIED.sample()
    arch.save("a.json")
    record = json.loads(Path("a.json").read_text())
    record["nodes"].reverse()
    Path("a.json").write_text(json.dumps(record, indent=1, sort_keys=True), encoding, newline="\r\n")
    loaded = nago.Architecture.load("a.json")
    assert (set(loaded.nodes), loaded.widths, loaded.origin) == (set(arch.nodes), arch.widths, arch.origin)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda r: r["nodes"][0]["inputs"].append(3), "node 1: its input 3 closes the cycle"),
        (lambda r: r["nodes"].pop(1), "node 3: its input 2 does not exist"),
        (lambda r: r["nodes"][1].update(width=99), "node 2: width is 99"),
        (lambda r: r["nodes"][1].update(width=10**12), "node 2: width"),
        (lambda r: r["nodes"][1].update(op="conv3x4"), "node 2: Unknown op 'conv3x4'"),
        (lambda r: r["nodes"][1].update(id=1), "node 1: two nodes"),
        (lambda r: r["nodes"][1].pop("stage"), "node 2: the key 'stage' is missing"),
        (lambda r: r.update(image_size=10**6), "image_size"),
        (lambda r: r.update(widths=[10**9] * 3), r"widths\[0\]"),
        (lambda r: r.update(head_width=16_000, classes=10**6), "over the limit"),
        (lambda r: r.update(nodes=r["nodes"] * 3000), "number of nodes"),
        (lambda r: r.update(version=4), "Upgrade NAGO"),
    ],
)
def test_a_bad_edit_is_refused_and_its_place_named(edit, named):
    record = TINY.sample().to_dict()
    edit(record)
    Path("a.json").write_text(json.dumps(record))
    with pytest.raises(nago.ConfigError, match=f"a.json.*{named}"):
        nago.Architecture.load("a.json")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=1), inner, max_size=1),
    max_leaves=3,
)


@pytest.mark.parametrize("in_node", [False, True])
@given(value=JSON, position=st.integers(0, 8))
def test_any_edit_gives_a_usable_network_or_a_message(in_node, value, position):
    original = TINY.sample()
    for key in original.to_dict()["nodes"][0] if in_node else original.to_dict():
        record = original.to_dict()
        (record["nodes"][position] if in_node else record)[key] = value
        try:
            arch = nago.Architecture.from_dict(record, "here")
        except nago.ConfigError as error:
            assert str(error).startswith("here")
        else:
            assert nago.count_costs(arch).params == arch.params


@pytest.mark.parametrize("content", ["", "[" * 100_000, '{"a": 1, "a": 2}', "[]"], ids=range(4))
def test_what_is_no_architecture_is_refused(content):
    Path("a.json").write_text(content)
    with pytest.raises(nago.ConfigError, match=r"a\.json is not"):
        nago.Architecture.load("a.json")


def test_the_networkx_graph_leads_from_the_stem_to_the_output():
    arch = VARIED.sample()
    graph = arch.to_networkx()
    assert nx.is_directed_acyclic_graph(graph)
    assert nx.descendants(graph, 0) == nx.ancestors(graph, arch.output) - {0} | {arch.output} == set(graph) - {0}


@pytest.mark.parametrize("levels", [["ws:n=10,k=4,p=0.5"] * 3, ["chain:n=4", None, "chain:n=3"], ["ba:n=20,m=2"]])
def test_a_drawing_shows_every_operation(levels):
    arch = nago.Generator(*levels).sample()
    svg = arch._repr_svg_()
    groups = [group for group in ElementTree.fromstring(svg).iter() if "fill: #8ecae6" in group.get("style", "")]
    assert len(groups) == len(arch.operations) + 1  # And the legend's.


def test_a_drawing_takes_its_format_from_the_suffix():
    nago.draw(VARIED.sample(), "a.PNG")
    assert Image.open("a.PNG").format == "PNG"
    with pytest.raises(nago.ConfigError, match=r"\.svg"):
        nago.draw(VARIED.sample(), "a.json")
