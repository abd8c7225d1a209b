"""Real policies of Stable-Baselines3, there and on to every runtime: `make test-libraries`."""

import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from torch import nn

import mlpfit
from helpers import close, in_c, javascript, regression
from mlpfit import Dense, InputError, Net

STATES = regression(512)[0]
SMALL = {"policy": "MlpPolicy", "seed": 0, "device": "cpu"}


def actor_of(policy):
    return nn.Sequential(
        policy.features_extractor, policy.mlp_extractor.policy_net, policy.action_net
    )


def test_a_policy_is_fine_tuned_and_runs_everywhere(tmp_path):
    agent = PPO(env="Pendulum-v1", n_steps=64, **SMALL).learn(128)
    net = Net.from_torch(actor_of(agent.policy))
    assert net.layers == (Dense(64, "tanh"), Dense(64, "tanh"), Dense(1))
    close(net.predict(STATES), agent.predict(STATES, deterministic=True)[0])

    teacher = np.tanh(STATES @ [[1], [-2], [0.5]])
    trainer = mlpfit.Trainer(net, lr=3e-3, seed=0)
    trainer.fit(STATES, teacher, epochs=40, batch_size=64)
    tuned = trainer.net
    wanted = tuned.predict(STATES)
    assert np.mean((wanted - teacher) ** 2) < 0.01 * np.mean((net.predict(STATES) - teacher) ** 2)

    for name in "policy.mjs", "policy.onnx", "policy.h":
        tuned.save(tmp_path / name)
    runtime = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    found = {
        "PyTorch": tuned.to_torch()(torch.tensor(STATES)).numpy(force=True),
        "node": javascript("module.mjs", [{"file": tmp_path / "policy.mjs", "x": STATES.tolist()}])[
            0
        ],
        "onnxruntime": runtime.run(["output"], {"input": STATES})[0],
        "C": in_c(tmp_path / "policy.h", STATES),
    }
    for runner, outputs in found.items():
        print(f"{runner}: within {abs(outputs - wanted).max():.1e}")
        close(outputs, wanted, 2e-6)

    new = nn.utils.parameters_to_vector(tuned.to_torch().parameters())
    nn.utils.vector_to_parameters(new, actor_of(agent.policy).parameters())
    close(agent.predict(STATES, deterministic=True)[0], wanted)


def test_the_nets_of_other_algorithms():
    options = {"buffer_size": 10, **SMALL}
    dqn, states = DQN(env="CartPole-v1", **options), regression(50, 4)[0]
    actions = Net.from_torch(dqn.q_net).predict(states).argmax(1)
    assert (actions == dqn.predict(states, deterministic=True)[0]).all()
    td3, sac = TD3(env="Pendulum-v1", **options), SAC(env="Pendulum-v1", **options)
    mean = nn.Sequential(sac.actor.latent_pi, sac.actor.mu, nn.Tanh())
    for agent, module in (td3, td3.actor), (sac, mean):
        torque = 2 * Net.from_torch(module).predict(STATES)
        close(torque, agent.predict(STATES, deterministic=True)[0])


class Greedy(nn.Module):
    """A whole policy, as people wrap it to export it."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


def exported(file, policy, outputs, dynamo):
    names = {"input_names": ["obs"], "output_names": outputs}
    torch.onnx.export(Greedy(policy).eval(), (torch.ones(1, 3),), file, dynamo=dynamo, **names)
    runtime = onnxruntime.InferenceSession(file)
    rows = [runtime.run(None, {"obs": state[None]}) for state in STATES[:20]]
    return dict(zip(outputs, map(np.concatenate, zip(*rows, strict=True)), strict=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_their_onnx_files(tmp_path, monkeypatch, dynamo):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    file, ppo = tmp_path / "policy.onnx", PPO(env="Pendulum-v1", **SMALL)
    wanted = exported(file, ppo.policy, ["actions", "values", "log_prob"], dynamo)
    with pytest.raises(InputError, match=r"'actions', 'values'.*output="):
        mlpfit.load(file)
    for name in "actions", "values":
        close(mlpfit.load(file, output=name).predict(STATES[:20]), wanted[name])

    sac = SAC(env="Pendulum-v1", buffer_size=10, **SMALL)
    wanted = exported(file, sac.actor, ["actions"], dynamo)
    net = mlpfit.load(file)
    assert net.sizes == [3, 256, 256, 1]
    close(net.predict(STATES[:20]), wanted["actions"])


@pytest.mark.filterwarnings("ignore")
def test_the_advice_for_a_file_of_discrete_actions_leads_to_its_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    ppo, states = PPO(env="CartPole-v1", **SMALL), regression(50, 4)[0]
    file, names = tmp_path / "policy.onnx", ["actions", "values", "log_prob"]
    torch.onnx.export(Greedy(ppo.policy), torch.ones(1, 4), file, output_names=names, dynamo=False)
    with pytest.raises(InputError, match="pass output='") as refusal:
        mlpfit.load(file, output="actions")
    net = mlpfit.load(file, output=str(refusal.value).split("'")[-2])
    assert (net.predict(states).argmax(1) == ppo.predict(states, deterministic=True)[0]).all()


def test_a_whole_agent_is_refused_with_what_to_pass(tmp_path, monkeypatch):
    # torch.compile turns this off for the whole process, and then another call is refused first.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    agent = PPO(env="CartPole-v1", **SMALL)
    sampling = SAC(env="Pendulum-v1", buffer_size=10, **SMALL).actor
    for whole in agent, agent.policy, sampling:
        with pytest.raises(InputError, match=r"policy\.action_net"):
            Net.from_torch(whole)
    agent.save(tmp_path / "agent.zip")
    with pytest.raises(InputError, match=r"Stable-Baselines3.*from_torch"):
        mlpfit.load(tmp_path / "agent.zip")
