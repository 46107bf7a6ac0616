"""Retrains in a child process of low priority, so that the proxy never loads XGBoost or waits for it.

Observations go in and the model comes out through pipes. The child writes no file, so it can die, or
outlive the proxy, at any moment.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from predictor.bundle import Bundle
from predictor.learning.calibration import Calibration
from predictor.learning.observations import Observation
from predictor.learning.promotion import Verdict
from sidecar.stdio import buffer_stdout

_NICENESS = 10
_LONGEST_RUN_S = 1800
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class RetrainingFailed(Exception):
    """The message is one line, and quotes no prompt."""


class Winner(NamedTuple):
    bundle: Bundle
    calibration: Calibration


async def retrain_in_child(
    prior: Bundle, incumbent: Bundle, shares: Sequence[Sequence[Observation]]
) -> tuple[Verdict, Winner | None]:
    """Cancelling it ends the child."""
    parts = [(bundle.graph, bundle.lookups) for bundle in (prior, incumbent)]
    request = await asyncio.to_thread(pickle.dumps, (parts, shares))
    return await asyncio.to_thread(_read_reply, await _ask_child(request))


async def _ask_child(request: bytes) -> bytes:
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
    except OSError as error:
        raise RetrainingFailed(f"its process did not start: {error.strerror}") from None
    try:
        async with asyncio.timeout(_LONGEST_RUN_S):
            reply, _ = await child.communicate(request)
    except TimeoutError:
        raise RetrainingFailed(f"it took over {_LONGEST_RUN_S} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        status = await child.wait()
    if status:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise RetrainingFailed(f"its process {how}")
    return reply


def _read_reply(reply: bytes) -> tuple[Verdict, Winner | None]:
    match pickle.loads(reply):
        case str(cause):
            raise RetrainingFailed(cause)
        case verdict, parts, calibration:
            return verdict, Winner(Bundle(*parts), calibration) if verdict.promoted else None
    raise RetrainingFailed("its process gave no result")


def _answer(request: bytes) -> object:
    try:
        from predictor.learning.retraining import retrain
        from predictor.training import TrainingError
    except Exception as error:  # XGBoost raises an error of its own when OpenMP is missing
        return f"a training library does not load: {' '.join(str(error).split()):.200}"
    (prior, incumbent), shares = pickle.loads(request)
    try:
        verdict, candidate, calibration = retrain(Bundle(*prior), Bundle(*incumbent), shares)
    except TrainingError as error:
        return Verdict(False, str(error)), None, None
    except Exception as error:
        return f"it raised {type(error).__name__}"
    return verdict, (candidate.graph, candidate.lookups), calibration


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the proxy, which ends its child
    if sys.platform == "win32":
        import psutil

        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(_NICENESS)
    with contextlib.redirect_stdout(sys.stderr):  # a library's chatter would garble the reply
        reply = _answer(sys.stdin.buffer.read())
    buffer_stdout()
    pickle.dump(reply, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
