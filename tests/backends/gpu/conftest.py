import pytest


@pytest.fixture
def interpreter(triton):
    from leyden.backends.gpu.devices.interpreter import InterpreterDevice

    return InterpreterDevice
