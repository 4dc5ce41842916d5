-- Forwards each stable MR, PET, SEG and RTSTRUCT series, and each rejection note, to Prognode.

-- Prognode's name under DicomModalities, and its AE title.
local MODALITY, AE_TITLE = "prognode", "PROGNODE"
local IMAGE_MODALITIES = { MR = true, PT = true, SEG = true, RTSTRUCT = true }
-- The IOCM document titles: quality reasons, patient safety reasons, incorrect worklist entry.
local REJECTION_TITLES = { ["113001"] = true, ["113037"] = true, ["113038"] = true }
local RETRY_PERIOD_SECONDS, MAX_RETRY_DELAY_SECONDS = 3 * 24 * 3600, 900
-- Exceeds the interval at which Orthanc saves its jobs, and the time that it takes to start.
local RESTART_MARGIN_SECONDS = 60
local CHANGES_PAGE_SIZE = 100

-- Returns nil if the resource at `path` does not exist.
local function get_json(path)
  local body = RestApiGet(path)
  return body and ParseJson(body)
end

-- Converts a UTC timestamp of Orthanc to seconds. Only differences are meaningful.
local function parse_time(timestamp)
  local year, month, day, hour, min, sec = timestamp:match("(....)(..)(..)T(..)(..)(..)")
  return os.time {
    year = year, month = month, day = day, hour = hour, min = min, sec = sec, isdst = false,
  }
end

local function get_current_time()
  return parse_time(os.date("!%Y%m%dT%H%M%S"))
end

local function is_rejection_note(instance_id)
  local titles = get_json("/instances/" .. instance_id .. "/tags?simplify").ConceptNameCodeSequence
  return titles and titles[1] and REJECTION_TITLES[titles[1].CodeValue]
end

-- Tests the sender, not the manufacturer: Prognode needs its own SEG once a radiologist edits it.
local function should_forward(series)
  local modality = series.MainDicomTags.Modality
  if IMAGE_MODALITIES[modality] or modality == "KO" then
    for _, instance_id in ipairs(series.Instances) do
      local sender = get_json("/instances/" .. instance_id .. "/metadata?expand").RemoteAET
      if sender ~= AE_TITLE and (modality ~= "KO" or is_rejection_note(instance_id)) then
        return true
      end
    end
  end
  return false
end

-- A permissive job continues after a refused instance, and never reports a failure.
local function submit_job(resource_ids, is_permissive)
  local job = { Resources = resource_ids, Synchronous = false, Permissive = is_permissive }
  RestApiPost("/modalities/" .. MODALITY .. "/store", DumpJson(job, true))
end

local function is_forwarding_job(job)
  return job.Type == "DicomModalityStore" and job.Content.RemoteAet == AE_TITLE
end

local function is_prognode_reachable()
  return RestApiPost("/modalities/" .. MODALITY .. "/echo", "{}") ~= nil
end

-- Orthanc does not retry a job. The delay doubles with each failure while Prognode is reachable.
local function retry_failed_jobs()
  local now, due_job_ids = get_current_time(), {}
  for _, job in ipairs(get_json("/jobs?expand")) do
    if is_forwarding_job(job) and job.State == "Failure" then
      local created_at, failed_at = parse_time(job.CreationTime), parse_time(job.CompletionTime)
      local delay = math.min(failed_at - created_at, MAX_RETRY_DELAY_SECONDS)
      if now >= failed_at + delay and now < created_at + RETRY_PERIOD_SECONDS then
        table.insert(due_job_ids, job.ID)
      end
    end
  end
  if #due_job_ids > 0 and is_prognode_reachable() then
    for _, job_id in ipairs(due_job_ids) do
      RestApiPost("/jobs/" .. job_id .. "/resubmit", "")
    end
  end
end

-- Returns the set of series IDs that received an instance shortly before Orthanc last stopped.
local function find_recent_series_ids()
  local window_seconds = (GetOrthancConfiguration().StableAge or 60) + RESTART_MARGIN_SECONDS
  local now, series_ids, cutoff = get_current_time(), {}, nil
  local last_sequence = get_json("/changes?last").Last
  while last_sequence > 0 do
    local since = math.max(last_sequence - CHANGES_PAGE_SIZE, 0)
    local query = string.format("/changes?since=%d&limit=%d", since, last_sequence - since)
    local changes = get_json(query).Changes
    for index = #changes, 1, -1 do
      local change = changes[index]
      local changed_at = parse_time(change.Date)
      -- A newer change may have occurred after this start, so it does not date the stop.
      if not cutoff and changed_at < now - RESTART_MARGIN_SECONDS then
        cutoff = changed_at - window_seconds
      elseif cutoff and changed_at < cutoff then
        return series_ids
      end
      local instance = change.ChangeType == "NewInstance" and get_json(change.Path)
      if instance then
        series_ids[instance.ParentSeries] = true
      end
    end
    last_sequence = since
  end
  return series_ids
end

-- A series that was not yet stable when Orthanc stopped never triggers OnStableSeries.
function Initialize()
  local submitted_at = {}
  for _, job in ipairs(get_json("/jobs?expand")) do
    for _, id in ipairs(is_forwarding_job(job) and job.Content.ParentResources or {}) do
      submitted_at[id] = math.max(submitted_at[id] or 0, parse_time(job.CreationTime))
    end
  end
  for id in pairs(find_recent_series_ids()) do
    local series = get_json("/series/" .. id)
    if (submitted_at[id] or 0) <= parse_time(series.LastUpdate) and should_forward(series) then
      submit_job({ id }, false)
    end
  end
  retry_failed_jobs()
end

function OnStableSeries(series_id)
  local series = get_json("/series/" .. series_id)
  if series and should_forward(series) then
    -- Before 1.11.1 there is no heartbeat, so only a new series triggers a retry.
    retry_failed_jobs()
    submit_job({ series_id }, false)
  end
end

-- A job stops at the first refused instance: send the others now, and retry the job later.
function OnJobFailure(job_id)
  local job = get_json("/jobs/" .. job_id)
  if job and is_forwarding_job(job) and job.Content.InstancesCount > 1 and is_prognode_reachable() then
    submit_job(job.Content.ParentResources, true)
  end
end

OnHeartBeat = retry_failed_jobs
