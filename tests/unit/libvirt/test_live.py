"""What is made of the XML that libvirt gives for a domain. A fault stays with that domain."""

import pytest

from ovn_metadata.libvirt import live

UUID, MAC = "11111111-1111-4111-8111-111111111111", "52:54:00:00:00:01"
OURS = f"xmlns:m='{live.NAMESPACE}'"


def read(metadata="", devices="", running="id='3'"):
    return live.read(
        UUID,
        f"""<domain type='kvm' {running}><name>web1</name><uuid>{UUID}</uuid>
        <metadata><other xmlns='urn:other'><x/></other>{metadata}</metadata>
        <devices>{devices}<interface type='bridge'><mac address='{MAC}'/>
        <source bridge='br0'/><target dev='vnet7'/></interface></devices></domain>""".encode(),
    )


def test_keys_lose_the_indentation_of_the_xml():
    text = "\n      user_data: |\n        a &lt; b\n    "
    domain, _ = read(f"<m:instance {OURS}>{text}</m:instance>")
    assert (domain.keys, domain.problem) == ("user_data: |\n  a < b\n", "")


@pytest.mark.parametrize(
    "element", [f"<m:instance {OURS}/>", f"<m:instance {OURS}>\n </m:instance>"]
)
def test_an_empty_element_gives_no_keys(element):
    domain, _ = read(element)
    assert (domain.keys, domain.problem) == ("", "")


def test_a_domain_that_is_shut_off_has_no_link_whatever_its_xml_names():
    assert [each.link for each in read()[1]] == ["vnet7"]
    domain, interfaces = read(running="")
    assert (domain.is_running, [each.link for each in interfaces]) == (False, [""])


@pytest.mark.parametrize(
    ("metadata", "devices", "words"),
    [
        (f"<m:instance {OURS}><name>x</name></m:instance>", "", "nothing but YAML"),
        ("<instance xmlns='urn:ovn-metadata:instance:2'/>", "", live.NAMESPACE),
        ("", "<interface><mac address='nonsense'/></interface>", "nonsense"),
        ("", f"<interface><mac address='{MAC}'/><mtu size='1'/></interface>", "mtu"),
    ],
)
def test_a_fault_is_named_and_the_links_are_still_known(metadata, devices, words):
    domain, interfaces = read(metadata, devices)
    assert "web1" in domain.problem and words in domain.problem
    assert (interfaces[-1].link, interfaces[-1].mac) == ("vnet7", MAC)


def test_what_is_no_xml_is_that_domains_problem():
    domain, interfaces = live.read(UUID, b"<domain>")
    assert "not valid XML" in domain.problem and (domain.id, interfaces) == (UUID, [])
