"""Gathering what the loop did on a step, for the rules that name mistakes.

Each checked step leaves these in the record as plain data, so a saved record gives the same findings. `facts[name]`
is None for one that is not known. The names may change between releases.

- `backwards`, `backward_calls`, `discarded`, `backward_line`, `step_line`: the backward passes, and the calls' lines.
- `gradient`, `uncleared`, `no_gradient`, `zero_gradient`, `loss_scale`: the norms that backward left and that the
  optimizer got, and the parameters that stand out.
- `optimizers`, `optimizers_built`, `rate`, `no_optimizer`: each optimizer's settings, and how the rate has gone.
- `weights`, `moved`, `put_back`, `broken_weights`, `broken_buffers`, `equal_rows`, `unregistered`: the model's state.
- `graph`, `labels`, `stale_casts`: the 40 autograd nodes nearest to the loss, and the labels' range.
- `models_in_eval`, `in_eval`, `extra_passes`, `random`: the modes, and a hash of the generator's state.
- `input`, `batch`, `first_layers`, `rows_alike`: the first input's shape and range, and hashes of the batch.
- `diverged`, `ranks_with_one_batch`: how the ranks compare.
- `stall`: backward passes that no step has followed.
- `incident`: what tracing a step found.
"""
