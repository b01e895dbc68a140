"""A user's own Hydra application, as written for the release. Its config is in own_hydra.yaml."""

import hydra
from hydra.core.hydra_config import HydraConfig

import hvdtrain


@hydra.main(version_base=None, config_path=".", config_name="own_hydra")
def main(config):
    summary = hvdtrain.train(config.trainer)
    again = hydra.compose("own_hydra", ["steps=9"])
    print("Result:", HydraConfig.get().job.num, summary["step"], again.trainer.train.max_steps)


if __name__ == "__main__":
    main()
