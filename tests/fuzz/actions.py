"""What users do around a model, by kind, as lines of Python over the names in `user`.

`see` takes what the twins must agree on. `$t` is a table's module, `$w` its weight, `$g` its gradient,
`$all` the parameters, `$batch` a batch, `$loss` a loss on one, and `$optimizer` a new optimizer. A line with
`$g` is skipped if there is none, and a kind with "dense" in its name if the tables are sparse.
"""

OPTIMIZERS = [
    "SGD($all, lr=0.1)",
    "Adagrad($all, lr=0.1, eps=0.05)",
    "SGD($all, lr=0.1, momentum=0.5)",
    "SGD(model.top.parameters(), lr=0.1)",
    "SGD([dict(params=[model.user.weight], lr=0.2), dict(params=[model.tags.weight])], lr=0.1)",
]
SPARSE_OPTIMIZERS = ["SparseAdam([model.get_submodule(t).weight for t in TABLES], lr=0.05, eps=0.05)"]
DENSE_OPTIMIZERS = [
    "Adam($all, lr=0.05, eps=0.05)",
    "Adam($all, lr=0.05, eps=0.05, amsgrad=True, foreach=True, weight_decay=0.1)",
    "AdamW($all, lr=0.05, eps=0.05, fused=True)",
    "SGD($all, lr=0.1, momentum=0.5, nesterov=True, weight_decay=0.1)",
    "RMSprop($all, lr=0.01, eps=0.05, centered=True)",
    "Adamax($all, lr=0.05, eps=0.05)",
]

BACKWARD, STEP, ZERO = "$loss.backward()", "optimizer.step()", "optimizer.zero_grad()"
SEE_ALL = "see([p.grad for p in model.parameters()], optimizer.state_dict()['state'])"
# After an error that both twins raise, what was half done may differ.
RECOVER = (
    "pending.clear(); kept.clear(); model.zero_grad(); model.load_state_dict(start); optimizer = $optimizer"
)

ACTIONS = {
    "tensor_hook": [
        "handles.append($w.register_hook(halved))",
        "handles.append($w.register_hook(lambda g: None if g is None else see(g, label='hook on $t')))",
        "handles.append($w.register_post_accumulate_grad_hook(lambda p: see(p.grad, label='after $t')))",
        "handles.append($w.register_post_accumulate_grad_hook(lambda p: setattr(p, 'grad', halved(p.grad))))",
        "handles.append($w.register_post_accumulate_grad_hook(lambda p: setattr(p, 'grad', None)))",
        "out = model(*$batch); out[1].register_hook(halved); loss_of(*out).backward()",
        "out = model(*$batch); out[1].retain_grad(); loss_of(*out).backward(); see(out[1].grad)",
        "loss = $loss; handles.append($w.register_hook(halved)); loss.backward()",
        "with torch.autograd.graph.register_multi_grad_hook([$w, model.top.bias], see): $loss.backward()",
    ],
    "node_hook": [
        "node = accumulator($w); handles += [node, node.register_prehook(lambda gs: (halved(gs[0]),))]",
        "n = accumulator($w); handles += [n, n.register_hook(lambda *_, p=$w: see(p.grad, label='$t'))]",
        "loss = $loss; accumulator($w).register_prehook(lambda gs: (halved(gs[0]),)); loss.backward()",
    ],
    "module_hook": [
        "handles.append($t.register_forward_hook(halve_output))",
        "handles.append($t.register_forward_pre_hook(shift_ids))",
        "handles.append($t.register_full_backward_pre_hook(halve_gradients))",
        "handles.append(model.top.register_forward_hook(halve_output))",
        "with nn.modules.module.register_module_forward_hook(halve_tables): $loss.backward()",
    ],
    "remove_hooks": ["[h.remove() for h in handles if hasattr(h, 'remove')]; handles.clear()"],
    "copy": [
        "model, optimizer = copy.deepcopy((model, optimizer))",
        "model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))",
        "model, optimizer = reloaded((model, optimizer))",
        "other = copy.deepcopy(model); loss_of(*other(*$batch)).backward(); see(other.user.weight.grad)",
        "$t = copy.deepcopy($t); optimizer = $optimizer",
        "see(copy.deepcopy($w), reloaded($w))",
        "see(copy.deepcopy($g), reloaded($g))",
    ],
    "cast": [
        "model.double(); optimizer = $optimizer",
        "model.float(); optimizer = $optimizer",
        "model.double().float(); optimizer = $optimizer",
        "model.to('cpu')",
        "model.zero_grad(); model.load_state_dict(start); model.bfloat16().float(); optimizer = $optimizer",
        "model.zero_grad(); model.share_memory()",
    ],
    "edit_gradient": [
        "$g.mul_(0.5)",
        "$g /= 2",
        "$g = $g * 2",
        "$g.neg_()",
        "$g.zero_()",
        "$g = $g.coalesce() if $g.is_sparse else $g.contiguous()",
        "$w.grad = None",
        "$g = $g.clone()",
        "$g.add_($g)",
        "$g.data = $g.data * 0.5",
        "torch._foreach_mul_([$g], 0.5)",
        "kept.append($g)",
        "$g.data.mul_(-1)",
        "$g.detach().mul_(0.5)",
        "kept.append($g.detach())",
        "[g.mul_(0.5) for g in kept]",
    ],
    "edit_dense_gradient": [
        "$g[2] = 0",
        "$g[3:5].add_(0.25)",
        "$g.clamp_(-0.1, 0.1)",
        "$g.nan_to_num_()",
        "$g.mul_(ramp($w))",
        "$g.add_($w.detach(), alpha=0.1)",
        "$g.copy_(ramp($w))",
        "$g.view(-1)[::2].zero_()",
        "$g.detach().numpy()[0] = 1",
        "$w.grad = ramp($w)",
        "$w.grad = ramp($w.T).T",
        "kept.append($g[:4])",
        "[g.mul_(0.5) for g in kept]",
    ],
    "read_gradient": [
        SEE_ALL,
        "see($g)",
        "see($g.shape, $g.is_sparse, $g.requires_grad)",
        "see($g.to_dense().sum(0))",
        "see(kept)",
        "see([p.grad is None for p in model.parameters()])",
    ],
    "read_dense_gradient": [
        "see($g.norm(), $g.abs().max(), $g.isfinite().all())",
        "see(torch._foreach_norm([$g], 2, dtype=torch.float64)[0].float())",
        "see($g.mean(), $g.std(), $g[2])",
        "see(torch.tensor($g.tolist()))",
        "master = ramp($w); master.data = $g.data; see(master)",
    ],
    "clip_dense": [
        "see(nn.utils.clip_grad_norm_($all, 0.5))",
        "see(nn.utils.clip_grad_norm_($all, 0.5, foreach=True))",
        "see(nn.utils.clip_grad_norm_($w, 0.1, norm_type='inf'))",
        "see(nn.utils.clip_grad_norm_($all, 2, norm_type=1))",
        "nn.utils.clip_grad_value_([p for p in [$w] if $g is not None], 0.05)",
    ],
    "backward": [
        BACKWARD,
        "loss_of(model(*$batch)[0]).backward()",
        "loss_of(model(*$batch)[1]).backward()",
        "left, right = model(*$batch); loss_of(left).backward(); loss_of(right).backward()",
        "loss = $loss; loss.backward(retain_graph=True); loss.backward()",
        "$loss.backward(inputs=[$w])",
        "$loss.backward(inputs=[model.top.weight])",
        "($loss + $loss).backward()",
        "pending.append($loss)",
        "pending and pending.pop().backward()",
        "loss_of(*torch.utils.checkpoint.checkpoint(model, *$batch, use_reentrant=False)).backward()",
    ],
    "autograd_grad": [
        "see(torch.autograd.grad($loss, $w))",
        "see(torch.autograd.grad(loss_of(model(*$batch)[0]), [$w], allow_unused=True))",
        "see(torch.autograd.grad($loss, model.top.weight))",
        "see(torch.autograd.grad($loss, $w, create_graph=True))",
        "loss_of(torch.autograd.grad($loss, model.item.weight, create_graph=True)[0].to_dense()).backward()",
        "loss = $loss; ($w.grad,) = torch.autograd.grad(loss, $w, retain_graph=True); loss.backward()",
    ],
    "dense_regulariser": [
        "($loss + 0.1 * $w.square().sum()).backward()",
        "(0.1 * $w.abs().sum() + $loss).backward()",
        "($loss + sum(0.1 * p.norm(2) for p in $all)).backward()",
        "$loss.backward(); ($w * $w).mean().backward()",
        "($loss + ($w @ $w.T).tanh().mean()).backward()",
        "pending.append($loss + 0.1 * $w.pow(2).sum())",
    ],
    "lookup": [
        "loss_of($t($batch[0])).backward()",
        "($loss + loss_of($t($batch[0]))).backward()",
        "($loss + loss_of(F.embedding($batch[0], $w, sparse=$t.sparse))).backward()",
        "($loss + loss_of($w[$batch[1]])).backward()",
        "with torch.no_grad(): see(model(*$batch))",
        "with torch.inference_mode(): see($t($batch[0]))",
        "model.train(not model.training)",
    ],
    "write_weight": [
        "with torch.no_grad(): $w.mul_(0.75)",
        "with torch.no_grad(): $w[2] = 0.5",
        "$w.data.add_(0.125)",
        "$w.detach().numpy()[3] = 0.25",
        "$w.data = ramp($w)",
        "$w.data = ramp($w.T).T",
        "$w = nn.Parameter(ramp($w)); optimizer = $optimizer",
        "model.clicks.weight = model.user.weight; optimizer = $optimizer",
        "nn.utils.vector_to_parameters(nn.utils.parameters_to_vector($all).detach() * 0.75, $all)",
    ],
    "freeze": [
        "$w.requires_grad_(False)",
        "$w.requires_grad_(not $w.requires_grad)",
        "model.requires_grad_()",
    ],
    "load": [
        "model.load_state_dict(start)",
        "model.load_state_dict(reloaded(model.state_dict()))",
        "model.load_state_dict(copy.deepcopy(start), assign=True); optimizer = $optimizer",
        "optimizer.load_state_dict(reloaded(optimizer.state_dict()))",
    ],
    "step": [
        STEP,
        "see(optimizer.step(lambda: (optimizer.zero_grad(), (loss := $loss).backward(), loss)[2]))",
        "scaler = torch.amp.GradScaler('cpu', 4.0); scaler.scale($loss).backward(); scaler.step(optimizer)",
        "optimizer.param_groups[0]['lr'] *= 0.5",
        "optimizer = $optimizer",
        "torch.optim.SGD([$w], lr=0.1).step()",
        "for b in ($batch, $batch): model.zero_grad(); loss_of(*model(*b)).backward(); optimizer.step()",
    ],
    "zero_grad": [ZERO, "model.zero_grad()", "optimizer.zero_grad(set_to_none=False)", "$t.zero_grad(False)"],
}
