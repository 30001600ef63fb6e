"""A child that sends back each message, and exits with status 7 once its parent has gone."""

import sys

from leyden.child_process import ChannelClosedError, channel_to_parent

parent = channel_to_parent()
try:
    while True:
        parent.send(parent.receive())
except ChannelClosedError:
    sys.exit(7)
