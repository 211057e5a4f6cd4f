class GraphModule(torch.nn.Module):
    def forward(self, primals_1: "f32[8, 8][8, 1]cpu", primals_2: "f32[8, 8][8, 1]cpu"):
        # File: /tmp/example/train.py:6 in torch_dynamo_resume_in_step_at_5, code: y = x @ w
        mm: "f32[8, 8][8, 1]cpu" = torch.ops.aten.mm.default(primals_1, primals_2);  primals_2 = None

        # File: /tmp/example/train.py:7 in torch_dynamo_resume_in_step_at_5, code: return y.tanh()
        tanh: "f32[8, 8][8, 1]cpu" = torch.ops.aten.tanh.default(mm);  mm = None

        # File: /tmp/example/train.py:6 in torch_dynamo_resume_in_step_at_5, code: y = x @ w
        permute: "f32[8, 8][1, 8]cpu" = torch.ops.aten.permute.default(primals_1, [1, 0]);  primals_1 = None
        return (tanh, tanh, permute)
