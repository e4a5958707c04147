#!/bin/sh
# Shrinks site-packages and precompiles bytecode, because every run pulls the image and starts a new container.
# Run it in the layer that installs the packages: a later layer cannot shrink an earlier one.
# It deletes only files that no package loads at run time, so that upgrading a dependency cannot break the image.
set -eu
cd "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"

find . -type d -name tests -prune -exec rm -r {} +
# Headers, sources and static libraries for building extensions.
find . -type f -regex '.*\.\(pyx\|pxd\|pxi\|a\|c\|h\|cpp\|hpp\)' -delete
# AWS service models. Only botocore's request signer and event stream parser are used.
rm -rf botocore/data/*/

# The parent directory is the standard library, for which the base image has no bytecode either.
python -B -m compileall -q -j 0 -x '/(site-packages/pip|idlelib|pydoc_data|tkinter|turtledemo)/' "$(dirname "$PWD")"
