"""Link tables, Slurm's topology.conf and NCCL's XML."""

import re
from pathlib import Path

import pytest
from support.process import logged_warnings

import plait
from plait.formats import load_topology, save_topology
from plait.formats.slurm import expand
from plait.topology import Link
from plait.topology.parts import NO_PROCESSOR_LIMITS, both_ways

PAGE = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
TABLE = """from,to,bandwidth,latency,both_ways
0,s,12.5 GB/s,1.5 us,yes
1,s,100 Gbit/s,,
0,1,1 GB/s,2 us,no
"""
LINKS = both_ways({(0, "s"): Link(1.5e-6, 12.5e9), (1, "s"): Link(0, 12.5e9)})
LINKS[0, 1] = Link(2e-6, 1e9)


@pytest.fixture
def load(tmp_path):
    def load(text, options="", encoding="utf-8"):
        (path := tmp_path / "mine").write_bytes(text.encode(encoding))
        topology = load_topology(f"{path}{options}")
        save_topology(topology, path)
        assert load_topology(path) == topology and topology.processor == NO_PROCESSOR_LIMITS
        return topology

    return load


def speeds(topology):
    return {pair: link.bandwidth / 1e9 for pair, link in topology.links.items()}


def test_a_table_as_people_save_it(load):
    rows = [line.split(",") for line in TABLE.splitlines()]
    assert load(TABLE.replace(",", "\t").replace("\n", "\r\n"), encoding="utf-16").links == LINKS
    for text in [
        TABLE,
        TABLE.replace("12.5 GB/s", '"12,500.0 MB/s"') + "Total,,26 GB/s",
        TABLE.replace(",", ";").replace("12.5 GB/s", "12.500.000 kB/s"),
        "\ufeffsep=;\n" + TABLE.replace(",", ";").replace(".", ","),
        "Our cluster,,,,\n,,,,\n" + TABLE.replace("\n", "\r") + ",,,,\n# the end",
        TABLE.replace(
            "from,to,bandwidth,latency,both_ways", " From ,TO,Bandwidth,Latency,Both ways"
        ),
        TABLE.replace("yes", "TRUE").replace("no", "FALSE").replace(" us", "\xa0µs"),
        TABLE.replace("\n0,", "\n0.0,").replace("100 Gbit/s", "100Gbps").replace("2 us", "2000 ns"),
        TABLE.replace("latency", "latency (us)").replace(" us", ""),
        "\n".join(",".join(f'"{cell}"' for cell in ["a, b", *row[::-1]]) for row in rows),
        "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * 5, *rows[1:]]),
    ]:
        assert load(text).links == LINKS, text


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("1 GB/s", "1", "line 4: the bandwidth '1' needs a unit"),
        ("1 GB/s", "0 GB/s", "line 4: the bandwidth must be from 1"),
        ("1 GB/s", '"1,200 GB/s"', "line 4: the comma .* write 1200 or 1.200"),
        ("1 GB/s", "1,5 GB/s", "line 4: the row has more cells"),
        ("2 us", "2", "line 4: the latency '2' needs a unit"),
        (",no", ",maybe", "line 4: both_ways must be yes or no"),
        ("0,1,", "s,0,", "line 4: line 2 has the link s→0 already"),
        ("0,1,", "0,-1,", "line 4: '-1' is neither a rank"),
        ("0,1,", "0,#REF!,", "line 4: '#REF!' is a spreadsheet's error"),
        ("0,1,", "0,,", "line 4: the column 'to' is empty"),
        ("1,s", "1,S", "line 3: the switches 's' and 'S' differ only in case"),
        ("\n0,", "\n2,", "ranks count from 0 without gaps, and rank 0 has no link"),
        ("us,yes", "us,no", "no links lead from rank 1 to rank 0"),
        ("latency", "latncy", "line 1: unknown column 'latncy'; is it 'latency'"),
        ("both_ways", "bidirectional", "line 1: .* is it 'both_ways'"),
        ("bandwidth", "speed", "line 1: the table needs a column 'bandwidth'"),
    ],
)
def test_a_bad_table_names_the_line_and_the_cause(load, old, new, words):
    with pytest.raises(plait.UsageError, match=f"mine: {words}"):
        load(TABLE.replace(old, new))


def test_a_point_among_semicolons_may_mark_thousands(load):
    table = TABLE.replace("12.5 GB/s", "12.500 GB/s")
    assert load(table).links == LINKS
    with pytest.raises(plait.UsageError, match="line 2: the point in"):
        load(table.replace(",", ";"))


def test_a_misspelt_switch_gets_a_warning(load):
    with logged_warnings() as warnings:
        load(TABLE + "1,z,1 GB/s")
    assert "line 5: the link 1→z leads to no other rank" in warnings[0]


def test_the_manuals_table(load):
    topology = load(re.findall(r"```csv\n(.*?)\n```", PAGE, re.DOTALL)[0])
    assert (topology.size, topology.switches) == (3, ("box0",))


CONF = """# Two racks
SwitchName=s0 Nodes=dev[9-10]  # the old ones
switchname=s1 nodes="dev[11-12],\\
dev2"
SwitchName=top Switches=s[0-1]
"""


def test_slurms_tree(load):
    with logged_warnings() as warnings:
        found = speeds(load(CONF))
    assert "100 Gbit/s" in warnings[0] and "oversubscribed" in warnings[0]
    below = {(0, "s1"): 12.5, (1, "s0"): 12.5, (2, "s0"): 12.5, (3, "s1"): 12.5, (4, "s1"): 12.5}
    assert found == both_ways(below | {("s0", "top"): 25, ("s1", "top"): 37.5})
    job = load(CONF, ":link=1GB/s:uplink=2GB/s:nodes=dev[12,11]:ranks_per_host=2")
    assert (job.hosts, job.switches) == ((0, 0, 1, 1), ("node dev12", "node dev11", "s1"))
    assert job.link(1, 2).bandwidth == 1e9
    printed = (
        "SwitchName=a Level=0 LinkSpeed=100 Nodes=n1\nSwitchName=b Level=0 LinkSpeed=200 Nodes=n2\n"
        "SwitchName=c Level=1 LinkSpeed=400 Nodes=n[1-2] Switches=a,b"
    )
    expected = {(0, "a"): 1, (1, "b"): 2, ("a", "c"): 4, ("b", "c"): 4}
    assert speeds(load(printed, ":link=1GB/s")) == both_ways(expected)
    blocks = load("BlockName=b1 Nodes=n[1-2]\nBlockName=b2 Nodes=n[3-4]\nBlockSizes=2,4")
    assert blocks.switches == ("b1", "b2", "all blocks")
    assert expand("r[1-2]n[09-10],a") == ["r1n09", "r1n10", "r2n09", "r2n10", "a"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("s[0-1]", "s[0-2]", "line 5: no line defines the switch 's2'"),
        ("s[0-1]", "s[0-1],top", "line 5: the switch 'top' is below itself"),
        ("s[0-1]", "s0", "no links lead from rank 0 to rank 1"),
        ("[9-10]", "[9-10", "line 2: the brackets"),
        ("[9-10]", "[10-9]", "line 2: expected a range"),
        ("[9-10]", "[0-9999]x[0-99999999999]", "line 2: .* limit of 65,536"),
        ("Nodes=", "Node=", "line 2: the key 'Node' is unknown"),
        ("# Two racks", "Include more.conf", "line 1: Include is not followed"),
    ],
)
def test_a_bad_tree(load, old, new, words):
    with pytest.raises(plait.UsageError, match=f"mine: {words}"):
        load(CONF.replace(old, new))


def gpu(bus, rank, peer):
    return f"""<pci busid="0000:{bus}:00.0" class="0x0302" link_speed="16.0 GT/s" link_width="8">
      <gpu dev="{rank}" sm="80" rank="{rank}">
        <nvlink target="0000:{peer}:00.0" count="1" tclass="0x030200"/>
        <nvlink target="0000:f0:00.0" count="2" tclass="0x068000"/>
        <nvlink target="0000:f1:00.0" count="4" tclass="0x068000"/>
      </gpu></pci>"""


CPU = 'arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143"'
SYSTEM = f"""<!-- a box --><system version="1">
  <cpu numaid="0" {CPU}>
    <pci busid="0000:01:00.0" class="0x060400" link_speed="Unknown" link_width="0">
      {gpu("0a", 1, "0B")}
      <pci busid="0000:02:00.0" class="0x020700" link_speed="32 GT/s" link_width="16">
        <nic><net name="mlx5_0" dev="0" speed="200000"/><net name="idle" speed="1000"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" {CPU}>{gpu("0b", 0, "0a")}</cpu>
</system>"""


def test_nccls_xml(load):
    bridge, nic = "pci 0000:01:00.0", "box1 nic 0000:02:00"
    fast = {(0, 1): 20, (0, "nvswitch"): 120, (1, "nvswitch"): 120}
    slow = {(0, "cpu1"): 12, (1, bridge): 12, (bridge, "cpu0"): 12, ("cpu0", "cpu1"): 22}
    assert speeds(load(SYSTEM)) == both_ways(fast | slow)
    boxes = speeds(load(SYSTEM, ":boxes=2:nvlink=25GB/s"))
    assert (boxes[3, "box1 nvswitch"], boxes[nic, f"box1 {bridge}"]) == (150, 48)
    assert [speed for pair, speed in boxes.items() if "rail" in str(pair)] == [25] * 4
    with logged_warnings() as warnings:
        bare = load(re.sub(r"(?s)<gpu.*?</gpu>", "", SYSTEM))
    assert "only PCIe" in warnings[0] and (bare.size, bare.link(0, 1).bandwidth) == (2, 12e9)
    for old, new, words in [
        ('rank="1"', 'rank="0"', "2 GPUs have rank=0"),
        ('count="2"', 'count="two"', "line 7: <nvlink> needs a whole number in count="),
        ("</system>", "", "not valid XML"),
    ]:
        with pytest.raises(plait.UsageError, match=words):
            load(SYSTEM.replace(old, new))
