class GraphModule(torch.nn.Module):
    def forward(self, L_x_: "f32[8, 8][8, 1]cpu", L_w_: "f32[8, 8][8, 1]cpu"):
        l_x_ = L_x_
        l_w_ = L_w_

        # File: /tmp/example/train.py:6 in torch_dynamo_resume_in_step_at_5, code: y = x @ w
        y: "f32[8, 8][8, 1]cpu" = l_x_ @ l_w_;  l_x_ = l_w_ = None

        # File: /tmp/example/train.py:7 in torch_dynamo_resume_in_step_at_5, code: return y.tanh()
        tanh: "f32[8, 8][8, 1]cpu" = y.tanh();  y = None
        return (tanh,)
