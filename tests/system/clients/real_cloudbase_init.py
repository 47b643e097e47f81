"""Runs cloudbase-init's plugins for the password, keys and network, with Windows stood in for.

It prints what they asked of Windows as JSON.
"""

import json
from unittest import mock

from cloudbaseinit.conf import CONF
from cloudbaseinit.metadata.services.httpservice import HttpService
from cloudbaseinit.osutils import factory
from cloudbaseinit.plugins.common.networkconfig import NetworkConfigPlugin
from cloudbaseinit.plugins.common.setuserpassword import SetUserPasswordPlugin
from cloudbaseinit.plugins.common.sshpublickeys import SetUserSSHPublicKeysPlugin

windows = mock.Mock(
    **{
        "generate_random_password.return_value": "pässword 1",
        "get_user_home.return_value": "/home",
        "add_network_team_nic.side_effect": LookupError("there is no such team"),
    }
)
factory.get_os_utils = lambda: windows
CONF([])
CONF.set_override("add_metadata_private_ip_route", False, "openstack")
service = HttpService()
assert service.load()
for plugin in SetUserSSHPublicKeysPlugin, SetUserPasswordPlugin, NetworkConfigPlugin:
    plugin().execute(service, {})
static = [call.args[1:] for call in windows.set_static_network_config.call_args_list]
print(json.dumps({"hostname": service.get_host_name(), "static": static}))
