mkdir -p "$logs" || exit
# Not by --output, which has patterns of its own and cannot name every path.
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
    [[ $folder =~ /step([1-9][0-9]*)/$ ]] && ((BASH_REMATCH[1] > newest)) && newest=${BASH_REMATCH[1]}
  done
  echo "$newest"
}

requeue_if_due() {
  last_step=$(saved_step)
  read -r state reason preempted < <(
    squeue --noheader --jobs="$SLURM_JOB_ID" --Format=State,Reason:40,PreemptTime
  )
  # Otherwise the job was cancelled, or Slurm is requeueing it already.
  [[ $state == RUNNING || $state == SIGNALING || $reason == TimeLimit ]] || return
  if [[ $preempted != [0-9]* ]]; then
    # Unwarned, the run was stopped by hand or because a node failed.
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
# scancel signals the nodes' processes. srun, if it were signalled, would kill them.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# At the time limit itself, this shell may be killed before the run has ended.
trap requeue_if_due TERM
first_step=$(saved_step)

srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
  --kill-on-bad-exit=1 --wait=0 "${train[@]}" "$frozen" &
srun=$!
# A signal ends a wait early.
while kill -0 $srun 2>/dev/null; do wait $srun; done
wait $srun
status=$?
# Only a run that stopped as asked gets more time. A preempted one may have been cut off anywhere.
((status == 130 || status == 143)) || warned=
((status == 0)) || requeue_if_due
exit $status
