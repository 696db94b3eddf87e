; Scalar-typed wrappers around AMD intrinsics, since Triton has no <2 x half> type to call them
; with. Triton links this file only if its key, "skinny", is part of the functions' names.
; Triton 3.6's cache does not notice edits here: rename a function when you change it.
target triple = "amdgcn-amd-amdhsa"

declare float @llvm.amdgcn.fdot2(<2 x half>, <2 x half>, float, i1)
declare float @llvm.amdgcn.fdot2.f32.bf16(<2 x bfloat>, <2 x bfloat>, float, i1)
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

; Emits no code. The scheduler moves no instruction across it.
define i32 @__skinny_fence(i32 %unused) alwaysinline {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}
