package control

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"muster/internal/health"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// maxProblems bounds a list of problems.
const maxProblems = 1000

func judge(state *store.State) health.Judge { return health.Judge{State: state, Now: time.Now()} }

func isNotice(p *pb.Problem) bool { return !problem.NeedsAttention(p) }

// jobInTrouble reports whether a job needs a person's attention.
func jobInTrouble(state *store.State, job *store.Job) bool {
	return problem.Worst(judge(state).Job(job, job.Waiting)) != nil
}

func nodeInTrouble(state *store.State, n *store.Node) bool {
	return problem.Worst(judge(state).Node(n)) != nil
}

// maxExplainedNodes is the size of cluster up to which a list of jobs says why each lacks room. That costs a look at every node.
const maxExplainedNodes = 200

// jobSummary is a job as it is listed among others.
func jobSummary(state *store.State, job *store.Job) *pb.Job {
	waiting := job.Waiting
	if len(waiting) > 0 && len(state.Nodes()) <= maxExplainedNodes {
		waiting = reconciler.Explain(state, job)
	}
	return jobView(job, judge(state).Job(job, waiting))
}

func explainedProblems(state *store.State, job *store.Job) []*pb.Problem {
	return slices.DeleteFunc(judge(state).Job(job, reconciler.Explain(state, job)), isNotice)
}

func (s *Server) ListProblems(ctx context.Context, req *pb.ListProblemsRequest) (*pb.ListProblemsResponse, error) {
	if req.Job.GetName() != "" {
		return readJob(ctx, s, req.Job, func(state *store.State, job *store.Job) (*pb.ListProblemsResponse, error) {
			return &pb.ListProblemsResponse{Problems: explainedProblems(state, job)}, nil
		})
	}

	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return nil, err
	}
	if err := s.Store.ConfirmLeadership(ctx); err != nil {
		return nil, Status(err)
	}
	problems, total := s.findProblems(namespace, maxProblems)
	return &pb.ListProblemsResponse{Problems: problems, ProblemsOmitted: uint32(total - len(problems))}, nil
}

// troubledJob is what findProblems sorts its jobs by, outside any view.
type troubledJob struct {
	job      *store.Job
	severity pb.Problem_Severity
	priority uint32
	problems int
}

// findProblems returns the first few problems that need attention, and how many there are. With no namespace, those
// of the cluster and its nodes come first, as those of jobs often follow from them. They leave the jobs half of the room.
func (s *Server) findProblems(namespace string, limit int) (problems []*pb.Problem, total int) {
	var jobs iter.Seq[*store.Job]
	s.Store.View(func(state *store.State) { jobs = state.JobsFrom(namespace, store.JobKey{}) })
	var troubled []troubledJob
	scanAll(s, jobs, func(state *store.State, job *store.Job) {
		if found := slices.DeleteFunc(judge(state).Job(job, job.Waiting), isNotice); len(found) > 0 {
			entry := troubledJob{job: job, severity: found[0].Severity, priority: job.Spec().Priority, problems: len(found)}
			troubled = append(troubled, entry)
			total += len(found)
		}
	})
	slices.SortStableFunc(troubled, func(a, b troubledJob) int {
		return cmp.Or(cmp.Compare(b.severity, a.severity), cmp.Compare(b.priority, a.priority))
	})

	if namespace == "" {
		all := s.nodeAndClusterProblems()
		problems = firstN(all, max(limit/2, limit-total))
		total += len(all)
	}
	for _, entry := range troubled {
		if len(problems) >= limit {
			break
		}
		viewItem(s, entry.job, func(state *store.State) {
			explained := explainedProblems(state, entry.job)
			problems = append(problems, explained...)
			total += len(explained) - entry.problems
		})
	}
	return firstN(problems, limit), total
}

func (s *Server) nodeAndClusterProblems() []*pb.Problem {
	status := s.MemberStatus()
	var problems, ofCluster []*pb.Problem
	var nodes iter.Seq[*store.Node]
	s.Store.View(func(state *store.State) {
		ofCluster = judge(state).Cluster(status)
		nodes = copyOf(state.Nodes())
	})
	scanAll(s, nodes, func(state *store.State, n *store.Node) { problems = append(problems, judge(state).Node(n)...) })
	return slices.DeleteFunc(append(ofCluster, problems...), isNotice)
}
