# An fp8 plan. What gets applied is each layer's action and products, and those are yours to edit:
#   action: skip        leaves the layer in bf16; convert turns it on
#   forward: null       runs that one product in bf16 (likewise grad_input and grad_weight)
# The rest records how the plan was made. To change an option, give its flag.
schema: 1
arch: gfx942
card: mi300x
emulated: true
recipe: tensorwise
dtypes: {forward: float8_e4m3fnuz, gradient: float8_e5m2fnuz}
options:
  arch: mi300x
  recipe: auto
  layers: all
  misfit: auto
  head: auto
  include: []
  exclude: ['*.o_proj']
  tokens: 8192
  lora: null
  compile: true
  activation_checkpointing: false
coverage: 0.8752
predicted_speedup: 0.449
predicted_memory_gib: 0.02
layers:
- name: model.layers.0.self_attn.q_proj
  kind: linear
  in_features: 64
  out_features: 64
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: tensorwise
      dtypes: [float8_e4m3fnuz, float8_e4m3fnuz]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
- name: model.layers.0.self_attn.k_proj
  kind: linear
  in_features: 64
  out_features: 32
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: tensorwise
      dtypes: [float8_e4m3fnuz, float8_e4m3fnuz]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
- name: model.layers.0.self_attn.v_proj
  kind: linear
  in_features: 64
  out_features: 32
  fits: true
  action: convert
  reason: fits
  products:
    forward:
      scaling: tensorwise
      dtypes: [float8_e4m3fnuz, float8_e4m3fnuz]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
- name: model.layers.0.self_attn.o_proj
  kind: linear
  in_features: 64
  out_features: 64
  fits: true
  action: skip
  reason: matched by --exclude
  products: {forward: null, grad_input: null, grad_weight: null}
- name: model.layers.0.mlp.gate_proj
  kind: linear
  in_features: 64
  out_features: 250
  fits: false
  action: pad
  reason: out_features 250 is not a multiple of 16; padded to 256
  products:
    forward:
      scaling: tensorwise
      dtypes: [float8_e4m3fnuz, float8_e4m3fnuz]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
- name: model.layers.0.mlp.up_proj
  kind: linear
  in_features: 64
  out_features: 250
  fits: false
  action: pad
  reason: out_features 250 is not a multiple of 16; padded to 256
  products:
    forward:
      scaling: tensorwise
      dtypes: [float8_e4m3fnuz, float8_e4m3fnuz]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
- name: model.layers.0.mlp.down_proj
  kind: linear
  in_features: 250
  out_features: 64
  fits: false
  action: pad
  reason: in_features 250 is not a multiple of 16; padded to 256
  products:
    forward:
      scaling: tensorwise
      dtypes: [float8_e4m3fnuz, float8_e4m3fnuz]
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
- name: lm_head
  kind: head
  in_features: 64
  out_features: 257
  fits: false
  action: pad
  reason: out_features 257 is not a multiple of 16; padded to 272; forward stays in bf16
  products:
    forward: null
    grad_input:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
    grad_weight:
      scaling: tensorwise
      dtypes: [float8_e5m2fnuz, float8_e4m3fnuz]
