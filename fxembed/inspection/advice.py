"""What to change, for each reason why something was left alone."""

import re

# The first pattern that a reason matches gives its advice.
_ADVICE = {
    "max_norm": "Drop max_norm, and renormalise the rows after optimizer.step() if you need to",
    "scale_grad_by_freq": "Drop scale_grad_by_freq; Adagrad also slows down frequent rows",
    "mode='max'": "Use mode='sum' or 'mean', or look rows up with nn.Embedding and take amax of those",
    "it has a hook": "Remove the hook, or move it to the module that calls the table",
    "subclass with its own forward": "Keep a plain table as a submodule, and do the extra work around it",
    "gradient hook": "Remove the hook from the weight, and make the weight a plain parameter",
    "weight is computed": "Look up the parameter itself, and apply the computation to the rows that you get",
    "weight is a tensor subclass": "Give the table a plain nn.Parameter",
    "its dtype": "Convert the table with .float(), .bfloat16() or .half()",
    "contiguous matrix": "Set weight.data = weight.data.contiguous()",
    "it is empty": "Remove the table, or give it rows and columns",
    "options change": "Keep the lookup's options, such as padding_idx, the same in every call",
    "padding_idx is out": "Give padding_idx a row of the table",
    "nested or sparse|are a tensor subclass": "Pass plain tensors: flat ids, with offsets for bags",
    "have dtype": "Pass ids and offsets as int32 or int64, and per-sample weights in the table's dtype",
    "it is on .*, but its": "Move the batch to the table's device",
    "per-sample weights|1-D|2-D": "Call the table as nn.EmbeddingBag's documentation says",
    "No fast kernel|kernel (cannot|needs|runs|takes)": "Run `fxembed doctor` to see what each kernel lacks",
    "outside the captured": "Mend what makes its caller run eagerly, or look it up elsewhere",
    "no captured method": "If another method looks it up, name that in transform(methods=...)",
    "LazyAdam does not": "Use fxembed.optim.LazyAdam if absent rows may stand still, or Adagrad",
    "also moves the rows": "Put the tables in a parameter group without momentum and weight_decay",
    "is not one of torch's": "Give the tables to SGD, Adagrad, Adam or an optimizer of fxembed.optim",
    "Adam with": "Drop that option from the tables' parameter group",
    "eps=0": "Give Adagrad an eps above 0",
    "SparseAdam refuses": "Make the tables with sparse=True, or use fxembed.optim.LazyAdam",
    "full gradient already|weight directly|dense gradient being added|came from outside": (
        "Regularise the rows that a lookup returns, not the whole weight; let zero_grad() set grads to None"
    ),
    "DistributedDataParallel": "If the table is large, shard it, with fxembed.plan(model, sharding=...)",
    "column-wise parts": "Shard the table row_wise, with fxembed.plan(model, sharding=...)",
    "autograd.grad": "Call a plain loss.backward()",
    "formed in full": "Leave its .grad alone between backward() and step(), but for clipping the norm",
    "lists a parameter twice": "List each parameter once, and drop differentiable=True",
    "another shape, dtype or device": "Move the model before making the optimizer",
    "yet to make the state": "Nothing: the next step is fused",
    "recompile limit": "Keep Python values that change, such as a step count, out of forward",
    "A graph break|runs eagerly:": "Rewrite this in code that Dynamo traces, or move it out of forward",
    "a change of mode": "Look all tables up under one mode, and detach() a result that needs no gradient",
    "depend on an earlier lookup": "If the ids need no rows, work them out before the first lookup",
    "the first call is for": "Give all tables one dtype and device",
    "widths change": "Split by Python integers that stay the same in every call",
    "Inductor failed": "Run `fxembed doctor` to check the compiler, or drop compile=True",
    "no pipeline has fed": "Loop over fxembed.pipeline(model, batches)",
    "arguments keep differing": "Have the pipeline's inputs= return the very tensors that the model is given",
    "only one exchange": "Make all lookups independent, and give all tables one dtype",
}
_OTHERWISE = {
    "lookup": "Use a plain nn.Embedding or nn.EmbeddingBag, with mode='sum' or 'mean'",
    "update": "Use SGD, Adagrad or an optimizer of fxembed.optim, after a plain backward()",
    "overlap": "Work the ids out from the batch alone, at the start of forward, with no graph break",
    "graph": "Make the lookups first, in plain tensor code",
}


def advice_on(topic: str, reason: str) -> str:
    return next(
        (advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), _OTHERWISE[topic]
    )
