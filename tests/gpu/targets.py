"""A GPU as the target of the back-end contract's rigs."""

from contextlib import ExitStack, closing, contextmanager

import numpy as np

from tests.engine.backends.rig import Target

READABLE_PAST_THE_END = 256


@contextmanager
def target_on(device):
    from cupy.cuda import runtime

    def copy_in(data):
        # 0xFF bytes are NaN in every float format, so a kernel that uses what lies past the end is caught.
        padded = np.concatenate([data.ravel(), np.full(READABLE_PAST_THE_END, 0xFF, np.uint8)])
        address = stack.enter_context(device.allocate(padded.nbytes))
        runtime.memcpyAsync(address, padded.ctypes.data, padded.nbytes, runtime.memcpyHostToDevice, 0)
        runtime.streamSynchronize(0)
        return address

    with ExitStack() as stack:
        yield Target(lambda workload: stack.enter_context(closing(device.backend(workload))), copy_in)
