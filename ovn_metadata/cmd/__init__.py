"""Entry points and subcommands: parse, call, print."""

import warnings

# oslo.service before 4.9 installs eventlet, which the ovs and oslo libraries then import. We never
# use it, so its farewell is not for our operators.
warnings.filterwarnings("ignore", message=r"\s*Eventlet is deprecated")
