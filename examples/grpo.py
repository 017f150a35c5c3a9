"""GRPO in one process: tokenmill samples, PyTorch learns, and the weights go back in place.

    python examples/grpo.py

SmolLM2-135M learns to add two digits and then stop. It needs `tokenmill[transformers]`.
"""

import argparse
import platform
import random
import re
import time
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from tokenmill import LLM, CompletionOutput, RequestOutput, SamplingParams

Question = tuple[int, int]

GROUP_SIZE = 8
QUESTIONS_PER_STEP = 3
CLIP = 0.2


def reward(question: Question, reply: CompletionOutput) -> float:
    """Half for ending on the right sum, and half for ending at all."""
    is_right = re.findall(r"\d+", reply.text)[-1:] == [str(sum(question))]
    return (is_right + (reply.finish_reason == "stop")) / 2


def sample(llm: LLM, questions: Sequence[Question], seed: int) -> list[RequestOutput]:
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in questions]
    params = [
        SamplingParams(n=GROUP_SIZE, temperature=1, max_tokens=12, logprobs=0, seed=1000 * seed + i)
        for i in range(len(chats))
    ]
    return llm.chat(chats, params, use_tqdm=False)


def rewards(questions: Sequence[Question], groups: Sequence[RequestOutput]) -> Tensor:
    """[questions, replies]"""
    pairs = zip(questions, groups, strict=True)
    return torch.tensor([[reward(q, reply) for reply in group.outputs] for q, group in pairs])


def group_loss(model: PreTrainedModel, group: RequestOutput, advantages: Tensor) -> Tensor:
    """The clipped objective, against the logprobs with which the engine sampled."""
    pad = torch.nn.utils.rnn.pad_sequence
    replies = pad([torch.tensor(reply.token_ids) for reply in group.outputs], batch_first=True)
    sampled = [
        torch.tensor(
            [at[id_].logprob for id_, at in zip(r.token_ids, r.logprobs or (), strict=True)]
        )
        for r in group.outputs
    ]
    old = pad(sampled, batch_first=True)
    mask = pad([torch.ones_like(each) for each in sampled], batch_first=True)

    # The replies share their prompt, which is therefore computed once.
    prompt = torch.tensor([group.prompt_token_ids])
    cache = model(prompt[:, :-1], logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(replies))
    inputs = torch.cat([prompt[:, -1:].expand(len(replies), 1), replies[:, :-1]], dim=1)
    logits = model(inputs, past_key_values=cache).logits
    new = logits.log_softmax(-1).gather(2, replies[..., None])[..., 0]

    ratios, gains = torch.exp((new - old) * mask), advantages[:, None]
    objective = torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains)
    return -(objective * mask).sum() / mask.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()

    # On Arm, "auto" would follow the checkpoint's type, and refuse the trainer's float32.
    on_arm = platform.machine() == "aarch64"
    dtype: Literal["auto", "float16"] = "float16" if on_arm else "auto"
    llm = LLM(args.model, dtype=dtype, generation_config="vllm", max_model_len=128)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), args.learning_rate, weight_decay=0, fused=True)

    rng, questions = random.Random(0), [(a, b) for a in range(10) for b in range(10)]
    rng.shuffle(questions)
    held_out, training = questions[:16], questions[16:]
    before, started = rewards(held_out, sample(llm, held_out, seed=0)).mean(), time.monotonic()

    for step in range(1, args.steps + 1):
        batch = rng.sample(training, QUESTIONS_PER_STEP)
        groups = sample(llm, batch, seed=step)
        scores = rewards(batch, groups)
        for group, its in zip(groups, scores, strict=True):
            if its.std() > 0:  # Equal rewards teach nothing.
                torch.autograd.backward(group_loss(model, group, (its - its.mean()) / its.std()))
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        llm.update_weights(trained)
        seconds, text = time.monotonic() - started, groups[0].outputs[0].text
        print(f"step {step:3}  {seconds:4.0f} s  reward {scores.mean():.2f}  {text!r}", flush=True)

    after = rewards(held_out, sample(llm, held_out, seed=0)).mean()
    print(f"Reward on held-out questions: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
