"""The part of `make gpu-compile` that needs neither a card nor its compiler."""

import pytest

from accelerators import thunks

LOOP = """\
0: kWhile
  condition:
    1: kKernel
  body:
    2: kCommandBuffer
      3: kKernel
      4: kGemm
    5: kAsyncStart
      6: kAllReduce
    7: kAsyncDone
    8: kConditional
      9: kCopy
10: kKernel
"""


def test_a_loop_that_the_host_drives_is_told_from_one_in_a_graph():
    program = thunks.parse(LOOP)
    [(loop, captured)] = program.loops()
    assert not captured
    assert (loop.launches(), loop.kernels(), loop.kernels(tests=False)) == (3, 5, 4)
    assert [thunk.branches() for thunk in loop.inner] == [0, 0, 0, 1]
    assert (program.launches(), program.branches()) == (4, 0)

    graph = thunks.parse("99: kCommandBuffer\n" + "".join(f"  {s}\n" for s in LOOP.splitlines()))
    assert graph.loops() == [(loop, True)]
    assert (graph.launches(), graph.kernels()) == (1, 6)


def test_a_dump_in_another_form_does_not_count_as_no_launches():
    with pytest.raises(ValueError, match="no thunks"):
        thunks.parse("Kernel\nKernel")
