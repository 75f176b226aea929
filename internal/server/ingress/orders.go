package ingress

import (
	"context"
	"strings"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file decides when an ACME authority is asked for a certificate, and stores what comes of that.

const (
	maxOrdersAtOnce = 4
	orderTimeout    = 3 * time.Minute
	// storePause comes between tries to store what has come of an order.
	storePause = 15 * time.Second
	// maxCauseSize bounds the authority's reason.
	maxCauseSize = 600
	// sweepInterval is how often the records of hosts that have gone are looked for.
	sweepInterval = time.Hour
)

// backoffs are the pauses after failures in a row. An order can fail two validations, and Let's Encrypt allows a host five in an hour.
var backoffs = []time.Duration{2 * time.Minute, 15 * time.Minute, 30 * time.Minute, time.Hour}

// placeOrders orders each certificate when it is due, until ctx ends.
func (s *Server) placeOrders(ctx context.Context) {
	var orders sync.WaitGroup
	defer orders.Wait()
	var sweptAt time.Time
	for ctx.Err() == nil {
		if time.Since(sweptAt) >= sweepInterval {
			s.sweepRecords(ctx)
			sweptAt = time.Now()
		}
		due, next := s.takeDueOrders(sweptAt.Add(sweepInterval))
		for _, host := range due {
			orders.Go(func() {
				s.order(ctx, host)
				s.finishOrder(ctx, host)
			})
		}
		select {
		case <-s.ordersChanged:
		case <-time.After(time.Until(next)):
		case <-ctx.Done():
		}
	}
}

// takeDueOrders returns the hosts to order for now, and when to look again, which is no
// later than latest. Nothing is due while no ingress node could answer a challenge.
func (s *Server) takeDueOrders(latest time.Time) (due []string, next time.Time) {
	if len(s.hub.Followers()) == 0 {
		return nil, latest
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now, next := time.Now(), latest
	for host, c := range s.certificates {
		switch {
		case c.orderAt.IsZero() || s.ordering.Has(host):
		case c.orderAt.After(now):
			if c.orderAt.Before(next) {
				next = c.orderAt
			}
		case len(s.ordering) < maxOrdersAtOnce:
			due = append(due, host)
			s.ordering.Add(host)
		}
	}
	return due, next
}

// finishOrder lets a host be ordered for again, once its site shows what has come of the last order.
func (s *Server) finishOrder(ctx context.Context, host string) {
	s.refresh(ctx, host)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.ordering, host)
	loop.Notify(s.ordersChanged)
}

// order asks for a host's certificate, and stores it or the failure.
func (s *Server) order(ctx context.Context, host string) {
	var settings acmeSettings
	s.Store.View(func(state *store.State) { settings = acmeSettingsOf(state) })
	if settings.directory == "" {
		return
	}

	limited, cancel := context.WithTimeout(ctx, orderTimeout)
	chain, key, err := s.obtain(limited, settings, host)
	cancel()
	if ctx.Err() != nil {
		return // The next leader orders it again.
	}
	if err != nil {
		s.Log.Warn("cannot obtain a certificate", "host", host, "error", err)
	} else {
		s.Log.Info("obtained a certificate", "host", host, "from", settings.directory)
	}

	edit := func(record *pb.CertificateRecord) (sealErr error) {
		if err != nil {
			record.Failure = nextFailure(record.Failure, settings, reasonOf(err), time.Now())
			return nil
		}
		record.Reset()
		record.Directory = settings.directory
		record.Chain = string(chain)
		record.Sealed, sealErr = s.secrets().Seal(store.CertificateSecret(host).String(), map[string]string{keyItem: string(key)})
		return sealErr
	}
	// A store that is full must not have the authority asked again and again.
	for s.Store.EditCertificate(ctx, host, edit) != nil && loop.Sleep(ctx, storePause) {
		s.Log.Warn("cannot store a certificate, and tries again", "host", host)
	}
}

func nextFailure(last *pb.OrderFailure, settings acmeSettings, cause string, now time.Time) *pb.OrderFailure {
	failure := &pb.OrderFailure{Cause: textfmt.Truncate(strings.ToValidUTF8(cause, "?"), maxCauseSize), Count: 1, SettingsRevision: settings.revision}
	if last.GetSettingsRevision() == settings.revision {
		failure.Count += last.GetCount()
	}
	failure.RetryAt = pb.Time(now.Add(backoffs[min(int(failure.Count), len(backoffs))-1]))
	return failure
}

// sweepRecords deletes those of hosts that no job names, once their certificates have run out. Until then a job may bring the host back.
func (s *Server) sweepRecords(ctx context.Context) {
	unused := map[string]*pb.CertificateRecord{}
	s.Store.View(func(state *store.State) {
		for _, id := range state.CertificateIDs() {
			if id != store.AccountsID && s.hub.Site(id) == nil {
				unused[id] = state.Certificate(id)
			}
		}
	})
	for id, record := range unused {
		if leaf := leafOf(record.Chain); leaf == nil || time.Now().After(leaf.NotAfter) {
			_ = s.Store.EditCertificate(ctx, id, func(record *pb.CertificateRecord) error { // The next sweep tries again.
				record.Reset()
				return nil
			})
		}
	}
}
