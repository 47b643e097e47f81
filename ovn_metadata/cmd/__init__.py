"""Entry points and subcommands: parse, call, print."""
