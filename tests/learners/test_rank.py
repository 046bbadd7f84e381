"""The rank subprocess alone. It never receives network parameters, so it opens no port."""

import signal
from contextlib import closing

import numpy as np
import pytest

from daskstack.learners.lightgbm.rank import RankLostError, RankProcess


def test_receive_times_out_without_progress():
    process = RankProcess(stall_timeout=0.3)
    with closing(process), pytest.raises(RankLostError, match="stall-timeout"):
        process.receive_reply()


def test_send_to_suspended_process_times_out():
    with closing(RankProcess(stall_timeout=0.3)) as process:
        process._process.send_signal(signal.SIGSTOP)
        with pytest.raises(RankLostError, match="stall-timeout"):
            process.send_message(np.zeros(1_000_000))
