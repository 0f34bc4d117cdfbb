"""What a compiled kernel's source says of its operands."""

from ledgerprobe.probe.observe.direct.inductor import parse_kernel

SOURCE = """
#include "{header}"
extern "C"  void  kernel(float* in_out_ptr0, const int64_t* in_ptr0, const float* in_ptr1, const float* in_ptr10,
                       float* out_ptr0, const int64_t ks0)
{{
    auto tmp0 = in_ptr0[static_cast<int64_t>(x0)];
    auto tmp1 = at::vec::Vectorized<float>::loadu(in_ptr1 + static_cast<int64_t>(x1 + 64L*tmp0), 16);
    auto tmp2 = in_ptr10[static_cast<int64_t>(tmp0)] + in_ptr10[static_cast<int64_t>(x1)];
    out_ptr0[static_cast<int64_t>(x0)] = tmp2;
}}
"""


def test_reads_writes_and_gathers():
    assert parse_kernel("k", SOURCE.format(header="a.h")).parameters[:5] == (
        ("in_out_ptr0", "mutate", False),
        ("in_ptr0", "read", False),
        ("in_ptr1", "read", True),
        ("in_ptr10", "read", False),
        ("out_ptr0", "write", False),
    )


def test_the_digest_follows_the_code_and_not_its_paths():
    here, there = (SOURCE.format(header=path) for path in ("/one/prefix.h", "/two/prefix.h"))
    assert parse_kernel("k", here).code == parse_kernel("k", there).code
    assert parse_kernel("k", here).code != parse_kernel("k", here.replace("64L", "32L")).code
