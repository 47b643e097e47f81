"""The northbound rows that bring a guest's request to the agent, where no Neutron writes them.

`replica` freezes the database as `rows`, `plan` finds the changes with no I/O (in `localports`,
`dhcp` and `routers`), `apply` commits them, and `watch` does so whenever a row changes.
"""
