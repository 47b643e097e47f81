"""What a guest's client makes of a profile and an instance file together."""

import json

import pytest

from ovn_metadata.store.format import clients, instance_file, merging
from ovn_metadata.store.instance import Domain
from tests.unit.store.samples import ID, KEY


def merged(profile, own, client=""):
    layers = [
        instance_file.layer(profile, "default.yaml", "profile"),
        instance_file.layer(f"id: a\n{own}", "a.yaml"),
    ]
    return merging.merge(layers, "a.yaml", Domain(ID, "a", client=client))


def config(key, text):
    return f"{key}: " + json.dumps(f"#cloud-config\n{text}")


@pytest.mark.parametrize(
    ("vendors", "users", "expected"),
    [
        ("runcmd: [a]", "runcmd: [b]", "a.yaml:2: user_data: cloud-init drops the 'runcmd' of def"),
        ("ntp: {pools: [a]}", "ntp: {pools: [b]}", "'ntp.pools' of default.yaml:1"),
        ("", "users: [name: deploy]", "a.yaml:2: 'users' leaves out the default user"),
        ("users: [deploy]", "a: b", "default.yaml:1: 'users' leaves out the default user"),
        ("runcmd: [a]", "runcmd: [a, b]", ""),
        ("runcmd: [a]", "runcmd: []", ""),
        ("runcmd: [a]", "packages: [b]", ""),
        ("runcmd: [a]", "runcmd: [b]\nvendor_data: {enabled: false}", ""),
        ("", "users: [default, name: deploy]", ""),
        ("", "users: [deploy]\ndisable_root: false", ""),
        ("", "users: [deploy]\nuser: admin", ""),
    ],
)
def test_vendor_data_and_user_data_are_judged_as_cloud_init_merges_them(vendors, users, expected):
    profile = f"{config('vendor_data', vendors)}\npublic_keys: {KEY}"
    warnings = merging.warnings(merged(profile, config("user_data", users)))
    assert [expected in each for each in warnings] == [True] * bool(expected)


def test_a_profiles_cloud_config_is_fatal_to_ignition_and_the_fix_works():
    profile = config("user_data", "a: b")
    assert not list(merging.warnings(merged(profile, "")))
    (warning,) = merging.warnings(merged(profile, "", "Ignition"))
    assert warning.startswith("default.yaml:1: user_data is no Ignition config")
    assert (
        clients.why_fatal(merged(profile, ""), clients.identify("Ignition/2.14.0", "/")) == warning
    )
    assert 'user_data: ""' in warning
    fixed = merged(profile, 'user_data: ""', "Ignition")
    assert (fixed.user_data, clients.why_fatal(fixed)) == (None, "")


@pytest.mark.parametrize(
    ("own", "client", "expected"),
    [
        ("""user_data: '{"ignition": {"version": "3.4.0"}}'""", "", "it runs Ignition"),
        ('user_data: "#ps1\\ndir"', "", "it runs cloudbase-init"),
        ('user_data: "version: v1alpha1\\nmachine: {}"', "", "it runs Talos"),
        ("", "cloudbase-init", "it runs cloudbase-init"),
        (config("user_data", "vendor_data2: {enabled: no}"), "", "a.yaml:2: user_data turns off"),
        (config("user_data", "cloud_final_modules: [scripts-user]"), "", "needs scripts_vendor"),
        (config("user_data", "phone_home: {url: 'http://example.org'}"), "", ""),
        (config("user_data", "disable_ec2_metadata: true"), "", ""),
        ("""user_data: '{"an_application": "of its own"}'""", "", ""),
        ("user_data: '-----BEGIN CERTIFICATE-----'", "", ""),
        ("""user_data: "#cloud-config-archive\\n- '#ps1 '\\n- '#!/bin/sh'" """, "", ""),
        ("", "", ""),
    ],
)
def test_a_guest_that_cannot_report_is_known_beforehand(own, client, expected):
    why = clients.why_no_report(merged("report_boot: true", own, client))
    assert expected in why and bool(why) == bool(expected)
