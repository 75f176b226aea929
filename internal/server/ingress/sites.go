package ingress

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// reviewInterval is how often every site is worked out again, since certificates run out with no change to the state.
const reviewInterval = 10 * time.Minute

// siteKeeper keeps the hub's sites those of the state. One goroutine owns it.
type siteKeeper struct {
	*Server
	feed *store.Feed
	// jobs has what was last seen of each job with routes, and readers the hosts whose certificates are in each variable.
	jobs    map[store.JobKey]routedJob
	readers map[store.VariableKey]store.Set[string]
	// generation is that of the cluster's keys under which the sites were last reviewed. It is nil when a review is due.
	generation *uint32
	ownKey     []byte // of all the certificates that the cluster's authority signs
}

// routedJob is all that a job's routes depend on.
type routedJob struct {
	versions []*pb.Version
	stable   *pb.Version
	stopped  bool
	hosts    []string
}

// refresh asks for a site to be worked out again.
type refresh struct {
	host string
	done chan struct{}
}

// refresh returns once the hub has what the state has now, and a host's site has been worked out again. The host may be "".
func (s *Server) refresh(ctx context.Context, host string) {
	request := refresh{host: host, done: make(chan struct{})}
	select {
	case s.refreshes <- request:
		<-request.done
	case <-ctx.Done():
	case <-s.Store.Context().Done():
	}
}

func newSiteKeeper(s *Server) *siteKeeper {
	return &siteKeeper{Server: s, feed: s.Store.Feed(), jobs: map[store.JobKey]routedJob{}, readers: map[store.VariableKey]store.Set[string]{}}
}

func (k *siteKeeper) run(ctx context.Context) {
	review := time.NewTicker(reviewInterval)
	defer review.Stop()
	for {
		select {
		case <-k.feed.Wake():
		case request := <-k.refreshes:
			k.update(store.Set[string]{request.host: {}})
			close(request.done)
		case <-review.C:
			k.generation = nil
		case <-ctx.Done():
			return
		}
		k.update(store.Set[string]{})
	}
}

// update works out the sites of some hosts, and those that may have changed. Signing and decrypting are done outside the view.
func (k *siteKeeper) update(hosts store.Set[string]) {
	generation := k.Credentials().Generation
	isReview := k.generation == nil || *k.generation != generation
	k.generation = &generation
	k.feed.Take(func(state *store.State, delta *store.Delta) {
		if isReview || delta.Settings {
			k.markAll(state, hosts)
		}
		for key := range delta.Jobs {
			k.markJob(state, key, hosts)
		}
		for key := range delta.Variables {
			maps.Copy(hosts, k.readers[key])
			delete(k.readers, key)
		}
	})

	for batch := range slices.Chunk(slices.Collect(maps.Keys(hosts)), store.ScanBatch) {
		k.updateSites(batch)
	}
	if len(hosts) > 0 {
		loop.Notify(k.ordersChanged)
	}
}

func (k *siteKeeper) markAll(state *store.State, hosts store.Set[string]) {
	for _, key := range state.RoutedJobs() {
		k.markJob(state, key, hosts)
	}
	for _, job := range k.jobs {
		for _, host := range job.hosts {
			hosts.Add(host)
		}
	}
}

// markJob adds a job's hosts, those that it has had too, unless nothing has changed that its routes depend on.
func (k *siteKeeper) markJob(state *store.State, key store.JobKey, hosts store.Set[string]) {
	job, old := state.Job(key), k.jobs[key]
	now := routedJob{versions: state.RoutedVersions(job)}
	if len(now.versions) > 0 {
		now.stable = job.NewestStable()
		now.stopped = job.Stopped()
	}
	if slices.Equal(now.versions, old.versions) && now.stable == old.stable && now.stopped == old.stopped {
		return
	}

	for _, v := range now.versions {
		now.hosts = append(now.hosts, state.HostsOf(v)...)
	}
	for _, host := range slices.Concat(old.hosts, now.hosts) {
		hosts.Add(host)
	}
	k.jobs[key] = now
	if len(now.versions) == 0 {
		delete(k.jobs, key)
	}
}

func (k *siteKeeper) updateSites(hosts []string) {
	sites, sources := make([]*pb.Site, len(hosts)), make([]*certificateSource, len(hosts))
	k.Store.View(func(state *store.State) {
		for i, host := range hosts {
			sites[i], sources[i] = siteOf(state, host)
		}
	})

	update := &pb.IngressUpdate{}
	var notes []store.Note
	for i, host := range hosts {
		old := k.certificateOf(host)
		current := k.chooseCertificate(host, sources[i], old, time.Now())
		if !proto.Equal(old.trouble(), current.trouble()) {
			notes = append(notes, store.NoteCertificateTrouble(host, current.trouble()))
		}
		k.setCertificate(host, sites[i], current)
		if sites[i] == nil {
			update.GoneSites = append(update.GoneSites, host)
		} else {
			update.Sites = append(update.Sites, sites[i])
		}
	}
	k.hub.Apply(update)
	k.traffic.dropGone(hosts, k.hub)
	if len(notes) > 0 {
		k.Store.Note(notes...)
	}
}

func (s *Server) certificateOf(host string) *certificate {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.certificates[host]
}

// setCertificate records a host's certificate, which may be nil, and completes its site.
func (s *Server) setCertificate(host string, site *pb.Site, c *certificate) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c == nil {
		delete(s.certificates, host)
		return
	}
	s.certificates[host] = c
	site.Chain = c.chain
	site.Key = c.key
	site.ClusterSigned = c.status.Source == pb.CertificateStatus_cluster
	site.KeyAuthorization = s.challenges[host]
}

// siteOf returns a host's site with no certificate, or nil, and where its certificate is to come from, or nil.
func siteOf(state *store.State, host string) (*pb.Site, *certificateSource) {
	rules := state.RulesFor(host)
	if len(rules) == 0 {
		return nil, nil
	}

	site := &pb.Site{Host: host, Namespace: rules[0].Job.Key.Namespace}
	var source *certificateSource
	for _, rule := range rules {
		// A submit that would give a host to two namespaces is refused. A rollback can slip past one that is under way.
		if rule.Job.Key.Namespace != site.Namespace {
			continue
		}
		i := slices.IndexFunc(site.Routes, func(r *pb.Route) bool { return r.Path == rule.Path })
		if i < 0 {
			i = len(site.Routes)
			site.Routes = append(site.Routes, &pb.Route{Path: rule.Path, Job: rule.Job.Key.Name, Service: rule.Service.Name, Plain: rule.Tls == pb.TLSOff})
		}
		isWanted := !rule.Job.Stopped() && rule.Job.Spec().Group(rule.Group.Name).GetCount() > 0
		site.Routes[i].Wanted = site.Routes[i].Wanted || isWanted
		isSettled := rule.Job.Stopped() || state.HasRoute(rule.Job.NewestStable(), host, rule.Path)
		site.Routes[i].Settled = site.Routes[i].Settled || isSettled

		// A host has one certificate. One from a variable goes before an automatic one.
		isCurrent := !rule.Job.Stopped() && rule.Job.Spec() == rule.Spec
		isBetter := source == nil || (source.variableKey.Path == "" && rule.CertificateVariable() != "" && isCurrent)
		if !site.Routes[i].Plain && rule.Tls != pb.TLSOff && isBetter {
			source = newCertificateSource(state, host, rule)
		}
	}
	slices.SortFunc(site.Routes, func(a, b *pb.Route) int { return strings.Compare(a.Path, b.Path) })
	return site, source
}
