# The route of each call of the Control service. What is not in the path comes
# from the body of a POST or a PATCH, and otherwise from the query.
type: google.api.Service
config_version: 3
http:
  rules:
    - { selector: muster.v1.Control.ListJobs, get: "/api/v1/jobs" }
    - { selector: muster.v1.Control.SubmitJob, post: "/api/v1/jobs", body: "*" }
    - { selector: muster.v1.Control.PlanJob, post: "/api/v1/plan", body: "*" }
    - { selector: muster.v1.Control.GetJob, get: "/api/v1/jobs/{job.name}" }
    - { selector: muster.v1.Control.WatchJob, get: "/api/v1/jobs/{job.name}/watch" }
    - { selector: muster.v1.Control.StopJob, post: "/api/v1/jobs/{job.name}/stop", body: "*" }
    - { selector: muster.v1.Control.StartJob, post: "/api/v1/jobs/{job.name}/start", body: "*" }
    - { selector: muster.v1.Control.RestartJob, post: "/api/v1/jobs/{job.name}/restart", body: "*" }
    - { selector: muster.v1.Control.PromoteJob, post: "/api/v1/jobs/{job.name}/promote", body: "*" }
    - { selector: muster.v1.Control.ScaleJob, post: "/api/v1/jobs/{job.name}/scale", body: "*" }
    - { selector: muster.v1.Control.RevertJob, post: "/api/v1/jobs/{job.name}/revert", body: "*" }
    - { selector: muster.v1.Control.GetHistory, get: "/api/v1/jobs/{job.name}/versions" }
    - { selector: muster.v1.Control.GetVersion, get: "/api/v1/jobs/{job.name}/versions/{version}", additional_bindings: [{ get: "/api/v1/jobs/{job.name}/version" }] }
    - { selector: muster.v1.Control.TagVersion, post: "/api/v1/jobs/{job.name}/versions/{version}/tag", body: "*" }

    - { selector: muster.v1.Control.TriggerJob, post: "/api/v1/jobs/{job.name}/trigger", body: "*" }
    - { selector: muster.v1.Control.PauseJob, post: "/api/v1/jobs/{job.name}/pause", body: "*" }
    - { selector: muster.v1.Control.ResumeJob, post: "/api/v1/jobs/{job.name}/resume", body: "*" }
    - { selector: muster.v1.Control.ListRuns, get: "/api/v1/jobs/{job.name}/runs" }
    - { selector: muster.v1.Control.WatchRun, get: "/api/v1/runs/{id}/watch" }
    - { selector: muster.v1.Control.CancelRun, post: "/api/v1/runs/{id}/cancel", body: "*" }

    - { selector: muster.v1.Control.ListAllocs, get: "/api/v1/allocs" }
    - { selector: muster.v1.Control.GetAlloc, get: "/api/v1/allocs/{id}" }
    - { selector: muster.v1.Control.StopAlloc, post: "/api/v1/allocs/{id}/stop", body: "*" }
    - { selector: muster.v1.Control.ReadLogs, get: "/api/v1/logs/{target.name}", additional_bindings: [{ post: "/api/v1/logs/{target.name}", body: "*" }] }
    - { selector: muster.v1.Control.Exec, post: "/api/v1/exec", body: "*" }
    - { selector: muster.v1.Control.ReadEvents, get: "/api/v1/events" }

    - { selector: muster.v1.Control.ListServices, get: "/api/v1/services" }
    - { selector: muster.v1.Control.GetService, get: "/api/v1/services/{name}" }
    - { selector: muster.v1.Control.WatchServices, get: "/api/v1/service-changes" }

    - { selector: muster.v1.Control.ListNodes, get: "/api/v1/nodes" }
    - { selector: muster.v1.Control.GetNode, get: "/api/v1/nodes/{name}" }
    - { selector: muster.v1.Control.ChangeNode, post: "/api/v1/nodes/{name}/{action}", body: "*" }
    - { selector: muster.v1.Control.RemoveNode, delete: "/api/v1/nodes/{name}" }
    - { selector: muster.v1.Control.CollectGarbage, post: "/api/v1/gc", body: "*" }

    - { selector: muster.v1.Control.ListVariables, get: "/api/v1/variables" }
    - { selector: muster.v1.Control.GetVariable, get: "/api/v1/variable/{path=**}" }
    - { selector: muster.v1.Control.PutVariable, patch: "/api/v1/variable/{variable.path=**}", body: "*" }
    - { selector: muster.v1.Control.DeleteVariable, delete: "/api/v1/variable/{path=**}" }
    - { selector: muster.v1.Control.GetVariableHistory, get: "/api/v1/variable-history/{path=**}" }
    - { selector: muster.v1.Control.RevertVariable, post: "/api/v1/variable-history/{variable.path=**}", body: "*" }

    - { selector: muster.v1.Control.ListNamespaces, get: "/api/v1/namespaces" }
    - { selector: muster.v1.Control.GetNamespace, get: "/api/v1/namespace/{name}" }
    - { selector: muster.v1.Control.UpdateNamespace, patch: "/api/v1/namespace/{name}", body: "*" }
    - { selector: muster.v1.Control.DeleteNamespace, delete: "/api/v1/namespace/{name}" }

    - { selector: muster.v1.Control.ListTokens, get: "/api/v1/tokens" }
    - { selector: muster.v1.Control.CreateToken, post: "/api/v1/tokens", body: "*" }
    - { selector: muster.v1.Control.RevokeToken, delete: "/api/v1/tokens/{token}" }

    - { selector: muster.v1.Control.ListIngress, get: "/api/v1/ingress" }
    - { selector: muster.v1.Control.GetNetwork, get: "/api/v1/network" }
    - { selector: muster.v1.Control.ListProblems, get: "/api/v1/problems" }
    - { selector: muster.v1.Control.GetUsage, get: "/api/v1/usage" }
    - { selector: muster.v1.Control.GetCluster, get: "/api/v1/cluster" }
    - { selector: muster.v1.Control.UpdateSettings, patch: "/api/v1/cluster/settings", body: "*" }
    - { selector: muster.v1.Control.RotateKeys, post: "/api/v1/cluster/rotate-keys", body: "*" }
    - { selector: muster.v1.Control.Backup, post: "/api/v1/cluster/backup", body: "*" }
