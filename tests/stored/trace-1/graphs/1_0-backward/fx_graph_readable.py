class GraphModule(torch.nn.Module):
    def forward(self, tanh: "f32[8, 8][8, 1]cpu", permute: "f32[8, 8][1, 8]cpu", tangents_1: "f32[8, 8][8, 1]cpu"):
        # File: /tmp/example/train.py:7 in torch_dynamo_resume_in_step_at_5, code: return y.tanh()
        mul: "f32[8, 8][8, 1]cpu" = torch.ops.aten.mul.Tensor(tanh, tanh);  tanh = None
        sub: "f32[8, 8][8, 1]cpu" = torch.ops.aten.sub.Tensor(1, mul);  mul = None
        mul_1: "f32[8, 8][8, 1]cpu" = torch.ops.aten.mul.Tensor(tangents_1, sub);  tangents_1 = sub = None

        # File: /tmp/example/train.py:6 in torch_dynamo_resume_in_step_at_5, code: y = x @ w
        mm_1: "f32[8, 8][8, 1]cpu" = torch.ops.aten.mm.default(permute, mul_1);  permute = mul_1 = None
        return (None, mm_1)
