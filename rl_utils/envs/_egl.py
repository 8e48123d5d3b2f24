"""Telling MuJoCo's EGL backend which GPU to draw on."""

import ctypes
import ctypes.util
import os

_EGL_CUDA_DEVICE_NV = 0x323A  # from the extension EGL_NV_device_cuda
_MOST_DEVICES = 10  # MuJoCo and dm_control list no more.


def device_number(gpu: int, counts_as_cuda: bool) -> int | None:
    """MUJOCO_EGL_DEVICE_ID for torch's `cuda:{gpu}`, or None if EGL cannot draw on that GPU.

    dm_control and MuJoCo 3 count EGL's devices. MuJoCo 4.2 counts the visible GPUs, as torch does: `counts_as_cuda`.
    """
    cuda_ids = _cuda_ids()
    visible = [word.strip() for word in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    # Some drivers number all of a machine's GPUs, and others only the visible ones.
    numbers_all = all(word.isdecimal() and int(word) in cuda_ids for word in visible)
    wanted = int(visible[gpu]) if numbers_all else gpu
    if wanted not in cuda_ids:
        return None
    return gpu if counts_as_cuda else cuda_ids.index(wanted)


def _cuda_ids() -> list[int | None]:
    """For each of EGL's devices, CUDA's number for it. Mesa's software renderer has none."""
    library = ctypes.util.find_library("EGL")
    if library is None:
        return []
    address_of = ctypes.CDLL(library).eglGetProcAddress
    address_of.restype = pointer = ctypes.c_void_p
    addresses = address_of(b"eglQueryDevicesEXT"), address_of(b"eglQueryDeviceAttribEXT")
    if not all(addresses):
        return []
    query_devices = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, pointer, pointer)(addresses[0])
    query_attribute = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, ctypes.c_int, pointer)(addresses[1])
    devices, count, cuda_id = (pointer * _MOST_DEVICES)(), ctypes.c_int(), ctypes.c_ssize_t()
    query_devices(_MOST_DEVICES, devices, ctypes.byref(count))
    return [
        cuda_id.value if query_attribute(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(cuda_id)) else None
        for device in devices[: count.value]
    ]
