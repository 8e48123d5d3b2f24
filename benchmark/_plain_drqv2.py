"""DrQ-v2's update in plain torch, by the official code's method: floats throughout, `grid_sample`, three optimizers.

It borrows only the layers of the script's `Agent`, and draws its random numbers in the script's order.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F

_PAD, _NOISE_CLIP = 4, 0.3


def shift(images: torch.Tensor) -> torch.Tensor:
    """Sample the padded float images on a grid that is moved by whole pixels."""
    batch, _, side, _ = images.shape
    padded = F.pad(images, [_PAD] * 4, mode="replicate")
    top, left = torch.randint(2 * _PAD + 1, (2, batch, 1, 1), device=images.device)
    steps = torch.arange(side, device=images.device)
    pixels = torch.stack(torch.broadcast_tensors(left + steps.view(1, -1), top + steps.view(-1, 1)), dim=3)
    return F.grid_sample(padded, (2 * pixels + 1) / padded.shape[-1] - 1, align_corners=False)


def _encode(agent: Any, obs: torch.Tensor) -> torch.Tensor:
    maps = agent.encoder.convolutions(shift(obs.flatten(1, 2).float()) / 255 - 0.5)
    return maps.movedim(1, -1).flatten(1)


def _act(agent: Any, features: torch.Tensor, sigma: float) -> torch.Tensor:
    mean = agent.actor.policy(agent.actor.trunk(features)).tanh()
    action = mean + (torch.randn_like(mean) * sigma).clamp(-_NOISE_CLIP, _NOISE_CLIP)
    return action + (action.clamp(-1, 1) - action).detach()


def _twins(critic: Any, features: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    both = torch.cat([critic.trunk(features), actions], dim=1)
    return torch.cat([critic.q1(both), critic.q2(both)], dim=1)


def critic_loss(agent: Any, target: Any, batch: Any, sigma: float) -> tuple[torch.Tensor, torch.Tensor]:
    features = _encode(agent, batch.observations)
    with torch.no_grad():
        following = _encode(agent, batch.next_observations)
        value = _twins(target, following, _act(agent, following, sigma)).amin(dim=1, keepdim=True)
        wanted = torch.where(batch.dones == 1, batch.rewards, batch.rewards + batch.discounts * value)
    return (_twins(agent.critic, features, batch.actions) - wanted).square().mean(dim=0).sum(), features.detach()


def actor_loss(agent: Any, features: torch.Tensor, sigma: float) -> torch.Tensor:
    return -_twins(agent.critic, features, _act(agent, features, sigma)).amin(dim=1).mean()


class Learner:
    def __init__(self, agent: Any, learning_rate: float = 1e-4, tau: float = 0.01) -> None:
        self.agent, self._target, self._tau = agent, copy.deepcopy(agent.critic), tau
        parts = agent.encoder, agent.critic, agent.actor
        self._encoder, self._critic, self._actor = (torch.optim.Adam(p.parameters(), learning_rate) for p in parts)

    def update(self, batch: Any, sigma: float) -> None:
        loss, features = critic_loss(self.agent, self._target, batch, sigma)
        self.agent.zero_grad()
        loss.backward()
        self._critic.step()
        self._encoder.step()
        actor_loss(self.agent, features, sigma).backward()
        self._actor.step()
        for old, new in zip(self._target.parameters(), self.agent.critic.parameters(), strict=True):
            old.data.copy_(self._tau * new.data + (1 - self._tau) * old.data)
