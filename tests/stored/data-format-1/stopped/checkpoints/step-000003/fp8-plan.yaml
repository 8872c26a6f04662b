# An fp8 plan. What gets applied is each layer's action and products, and those are yours to edit:
#   action: skip        leaves the layer in bf16; convert turns it on
#   forward: null       runs that one product in bf16 (likewise grad_input and grad_weight)
#   scaling: rowwise    or tensorwise, delayed, blockwise or mxfp8, where the arch has it
# The rest records how the plan was made. To change an option, give its flag.
schema: 1
arch: sm90
card: h100
emulated: true
recipe: rowwise-forward
dtypes: {forward: float8_e4m3fn, gradient: float8_e5m2}
options:
  arch: auto
  recipe: auto
  layers: auto
  misfit: auto
  head: auto
  include: []
  exclude: []
  tokens: 112
  lora: 1
  compile: false
  activation_checkpointing: false
  fuse: null
  recompute_mlp: false
  optimizer: adamw
  lora_base: bf16
coverage: 1.0
predicted_speedup: 0.226
predicted_memory_gib: 0.0
fused_blocks: 0
layers:
- name: model.layers.0.self_attn.q_proj
  kind: linear
  in_features: 16
  out_features: 16
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: model.layers.0.self_attn.k_proj
  kind: linear
  in_features: 16
  out_features: 8
  fits: false
  action: pad
  reason: out_features 8 is not a multiple of 16; padded to 16
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: model.layers.0.self_attn.v_proj
  kind: linear
  in_features: 16
  out_features: 8
  fits: false
  action: pad
  reason: out_features 8 is not a multiple of 16; padded to 16
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: model.layers.0.self_attn.o_proj
  kind: linear
  in_features: 16
  out_features: 16
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: model.layers.0.mlp.gate_proj
  kind: linear
  in_features: 16
  out_features: 16
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: model.layers.0.mlp.up_proj
  kind: linear
  in_features: 16
  out_features: 16
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: model.layers.0.mlp.down_proj
  kind: linear
  in_features: 16
  out_features: 16
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
- name: score
  kind: linear
  in_features: 16
  out_features: 4
  fits: false
  action: pad
  reason: out_features 4 is not a multiple of 16; padded to 16
  products:
    forward:
      scaling: rowwise
      dtypes: [float8_e4m3fn, float8_e4m3fn]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2, float8_e4m3fn]
