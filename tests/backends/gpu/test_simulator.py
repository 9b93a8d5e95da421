"""The PTX simulator on a kernel written by hand, as it is and with planted faults."""

import jax
import numpy as np
import pytest

from support import ptx

# Two warps reverse 64 numbers by way of shared memory, and add 1.
REVERSE = """
.visible .entry reverse(.param .u64 reverse_param_0, .param .u64 reverse_param_1) .reqntid 64
{
    ld.param.b64 %source, [reverse_param_0];
    ld.param.b64 %target, [reverse_param_1];
    mov.u32 %own, %tid.x;
    mad.wide.u32 %source, %own, 4, %source;
    mad.wide.u32 %target, %own, 4, %target;
    shl.b32 %place, %own, 2;
    cp.async.ca.shared.global [%place], [%source], 4;
    cp.async.commit_group;
    cp.async.wait_group 0;
    bar.sync 0;
    sub.s32 %mirror, 252, %place;
    ld.shared.f32 %value, [%mirror];
    add.f32 %value, %value, 0f3F800000;
    setp.lt.u32 %inside, %own, 64;
    @!%inside bra $done;
    st.global.f32 [%target], %value;
$done:
    ret;
}
"""
NUMBERS = np.arange(64, dtype=np.float32)


def run(kernel):
    return ptx.launch(kernel, (1,), [NUMBERS], [jax.ShapeDtypeStruct((64,), np.float32)])[0]


def planted(sound, faulty):
    assert REVERSE.count(sound) == 1
    return REVERSE.replace(sound, faulty)


def test_the_sound_kernel():
    assert run(REVERSE).tolist() == list(range(64, 0, -1))


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        ("[%source], 4", "[%source+4], 4", "out of bounds: bytes 4 to 259 of parameter 0"),
        ("[%source], 4", "[%source+-4], 4", "out of bounds: bytes -4 to 251 of parameter 0"),
        ("[%target], %value", "[%target+4], %value", "out of bounds.* parameter 1"),
        ("[%mirror]", "[%mirror+232448]", "out of bounds in shared memory"),
        ("[%mirror]", "[%mirror+2]", "misaligned"),
        ("[%target], %value", "[%source], %value", "a write to the input 0"),
        ("%own, 64;", "%own, 63;", "4 bytes of parameter 1 are never written"),
        ("%own, 4, %target", "%own, 0, %target", "written twice"),
        ("$done:", "st.global.b32 [%target], %own; $done:", "written twice"),
        ("bar.sync 0;", "", "a race in shared memory"),
        ("$done:", "st.shared.f32 [%place], %value; $done:", "a race in shared memory"),
        ("%own, 64;", "%own, 32; @%inside bra $other; bar.sync 0; $other: bar.sync 0;", "different barriers"),
    ],
)
def test_a_planted_fault_is_caught(sound, faulty, message):
    with pytest.raises(ptx.Fault, match=message):
        run(planted(sound, faulty))


@pytest.mark.parametrize(
    ("sound", "faulty"), [("wait_group 0", "wait_group 1"), ("%value, %value,", "%value, %unset,")]
)
def test_what_is_read_before_it_is_set_is_nan(sound, faulty):
    assert np.isnan(run(planted(sound, faulty))).all()


def test_an_unknown_instruction_is_not_passed_over():
    with pytest.raises(KeyError, match="atom"):
        run(planted("st.global.f32 [%target], %value", "atom.global.add.f32 %old, [%target], %value"))
