# The agent alone:
#     podman build --tag ovn-metadata-agent .
# As a layer on the Neutron image of a deployment, whose start scripts and probes it keeps:
#     podman build --target layer --build-arg BASE=IMAGE --tag IMAGE-ovn-metadata .
# See docs/containers.md.
ARG BASE=docker.io/library/debian:13-slim

FROM ${BASE} AS layer
# The programs that ours replaces.
ARG NAMES="neutron-ovn-metadata-agent neutron-ovn-agent"
USER root
RUN --mount=type=bind,target=/run/source /run/source/tools/install-in-image
USER neutron

FROM layer AS alone
CMD ["neutron-ovn-metadata-agent"]
