; Scalar-typed wrappers around AMD intrinsics, since Triton has no <2 x half> type to call them
; with. Triton links this file only if its key, "skinny", is part of the functions' names.
; Triton 3.6's cache does not notice edits here: rename a function when you change it.
target triple = "amdgcn-amd-amdhsa"

declare float @llvm.amdgcn.fdot2(<2 x half>, <2 x half>, float, i1)
declare float @llvm.amdgcn.fdot2.f32.bf16(<2 x bfloat>, <2 x bfloat>, float, i1)
declare <2 x half> @llvm.fma.v2f16(<2 x half>, <2 x half>, <2 x half>)
declare i32 @llvm.amdgcn.perm(i32, i32, i32)
declare void @llvm.assume(i1)
declare void @llvm.amdgcn.sched.barrier(i32 immarg)

define float @__skinny_dot2_float16(i32 %a, i32 %b, float %total) alwaysinline {
  %a_pair = bitcast i32 %a to <2 x half>
  %b_pair = bitcast i32 %b to <2 x half>
  %sum = call float @llvm.amdgcn.fdot2(<2 x half> %a_pair, <2 x half> %b_pair, float %total, i1 false)
  ret float %sum
}

define float @__skinny_dot2_bfloat16(i32 %a, i32 %b, float %total) alwaysinline {
  %a_pair = bitcast i32 %a to <2 x bfloat>
  %b_pair = bitcast i32 %b to <2 x bfloat>
  %sum = call float @llvm.amdgcn.fdot2.f32.bf16(<2 x bfloat> %a_pair, <2 x bfloat> %b_pair, float %total, i1 false)
  ret float %sum
}

define i32 @__skinny_multiply_add(i32 %a, i32 %b, i32 %c) alwaysinline {
  %a_pair = bitcast i32 %a to <2 x half>
  %b_pair = bitcast i32 %b to <2 x half>
  %c_pair = bitcast i32 %c to <2 x half>
  %pair = call <2 x half> @llvm.fma.v2f16(<2 x half> %a_pair, <2 x half> %b_pair, <2 x half> %c_pair)
  %word = bitcast <2 x half> %pair to i32
  ret i32 %word
}

define i32 @__skinny_permute(i32 %high, i32 %low, i32 %selectors) alwaysinline {
  %word = call i32 @llvm.amdgcn.perm(i32 %high, i32 %low, i32 %selectors)
  ret i32 %word
}

define i32 @__skinny_assume_bfloat16(i32 %bits) alwaysinline {
  %rest = and i32 %bits, 65535
  %exact = icmp eq i32 %rest, 0
  call void @llvm.assume(i1 %exact)
  ret i32 %bits
}

; Emits no code. The scheduler moves no instruction across it.
define i32 @__skinny_fence(i32 %unused) alwaysinline {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}
