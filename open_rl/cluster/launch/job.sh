# This is the body of the job. It runs `open-rl train` on every node, and requeues the job after a
# preemption or at the time limit. The lines above it set the variables that it reads.
mkdir -p "$logs" || exit
# sbatch's --output is not used, because it expands patterns and so cannot name every path.
exec >>"$logs/slurm-$SLURM_JOB_ID.log" 2>&1
cd "$workdir" || exit
echo "Start $((${SLURM_RESTART_COUNT:-0} + 1)) of job $SLURM_JOB_ID on $SLURM_JOB_NODELIST, $(date)"
frozen=$logs/slurm-$SLURM_JOB_ID.yaml
printf %s "$config" >"$frozen" || exit

# Print the step of the newest checkpoint, or 0. A queued job can outlive the version of open_rl
# that wrote it, so this script may depend on the command and the run folder, but on no module.
saved_step() {
  local folder newest=0
  for folder in "$checkpoints"/step*/; do
    # A checkpoint gets a name of this form only once it is complete.
    [[ $folder =~ /step([1-9][0-9]*)/$ ]] || continue
    ((BASH_REMATCH[1] > newest)) && newest=${BASH_REMATCH[1]}
  done
  echo "$newest"
}

# Requeue the job if it was preempted, or if time ran out after it saved a new checkpoint.
requeue_if_due() {
  last_step=$(saved_step)
  read -r state reason preempted < <(
    squeue --noheader --jobs="$SLURM_JOB_ID" --Format=State,Reason:40,PreemptTime
  )
  # In any other state, the job was cancelled or Slurm is already requeueing it.
  [[ $state == RUNNING || $state == SIGNALING || $reason == TimeLimit ]] || return
  if [[ $preempted != [0-9]* ]]; then
    # If time did not run out either, the run was stopped by hand or has failed.
    [[ $warned || $reason == TimeLimit ]] || return
    if ((last_step <= first_step)); then
      echo "Not requeueing: time ran out before a new checkpoint. Raise slurm.time."
      return
    fi
  fi
  echo "Requeueing, to resume from the last checkpoint."
  scontrol requeue "$SLURM_JOB_ID"
}

warned=
# USR1 is Slurm's warning that time is short. scancel passes it on to the processes on every node as
# TERM. Signalling srun instead would make it kill them.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# At the time limit, Slurm may kill this shell before the run has ended, so requeue at once.
trap requeue_if_due TERM
first_step=$(saved_step)

srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
  --kill-on-bad-exit=1 --wait=0 "${train[@]}" "$frozen" &
srun=$!
# A trapped signal makes `wait` return early, so wait until srun has really gone.
while kill -0 $srun 2>/dev/null; do wait $srun; done
wait $srun
status=$?
# A warned run gets more time only if it stopped cleanly. A preempted run is requeued whatever its
# status, because it may have been cut off at any point.
((status == 130 || status == 143)) || warned=
((status == 0)) || requeue_if_due
exit $status
