# For `ray job submit --runtime-env jobs/runtime_env.yaml`, from the repository's root.
# It installs nothing: the dependencies come with the nodes' image, and raycap's code with the job.
working_dir: .
excludes:
  # Only these two folders go up, so runs, data and secrets stay here whatever they are called.
  # Put a recipe or a chunker of your own into jobs/.
  - /*
  - "!/."  # The folder itself, which Ray tests too.
  - "!/raycap"
  - "!/jobs"
  - .env*
  - __pycache__
