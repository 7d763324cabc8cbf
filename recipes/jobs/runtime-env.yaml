# For `ray job submit --runtime-env recipes/jobs/runtime-env.yaml`, from the root of a checkout.
# The job brings the recipes and Packtrain's code, so the nodes need only its dependencies; an installed copy gives way.
working_dir: recipes
py_modules: [platform/packtrain, models/packtrain_models]
env_vars:
  # Ray would kill the job 3 seconds after `ray job stop`, before it has written its checkpoint.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
  # Put no credentials here: Ray stores these values with the job. Give them to the nodes instead.
