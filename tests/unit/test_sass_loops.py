"""The counter that the tests of the kernels' hot loops rely on."""

from support.sass import hot_loops

# An outer loop holds a loop that multiplies. That one waits for a barrier at the kernel's end.
LISTING = """
        /*0000*/                   LDG.E R0, desc[UR4][R2.64] ;
.L_x_0:
        /*0010*/                   MOV R1, RZ ;
.L_x_1:
        /*0020*/               @P1 LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/                   LDGSTS.E.BYPASS.128 [R8], desc[UR4][R2.64] ;
        /*0040*/                   LDGDEPBAR ;
        /*0050*/              @!P2 BRA `(.L_x_3) ;
.L_x_2:
        /*0060*/                   HMMA.16816.F32.BF16 R12, R4, R6, R12 ;
        /*0070*/                   STL [R1], R12 ;
        /*0080*/                   BRA.U UP0, `(.L_x_1) ;
        /*0090*/                   STG.E desc[UR4][R2.64], R12 ;
        /*00a0*/               @P0 BRA `(.L_x_0) ;
        /*00b0*/                   EXIT ;
.L_x_3:
        /*00c0*/                   SYNCS.PHASECHK.TRANS64.TRYWAIT P2, [UR6], R9 ;
        /*00d0*/              @!P2 BRA `(.L_x_3) ;
        /*00e0*/                   BRA `(.L_x_2) ;
.L_x_4:
        /*00f0*/                   BRA `(.L_x_4);
"""


def test_the_hot_loop_is_the_innermost_one_that_uses_the_tensor_cores():
    [loop] = hot_loops(LISTING, warps=4)
    assert len(loop) == 10
    assert loop.instructions_per(640) == 2
    assert loop.unpipelined_loads == 1
    assert loop.spills == 1
    assert loop.tensor_core_opcodes == {"HMMA.16816.F32.BF16"}


def test_without_tensor_cores_every_innermost_loop_is_hot():
    [loop] = hot_loops(LISTING.replace("HMMA", "FFMA"), warps=4)
    assert loop.mix == {"SYNCS": 1, "BRA": 1}
