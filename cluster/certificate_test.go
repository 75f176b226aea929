package cluster

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"

	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/pb"
)

const twoMonths = 60 * 24 * time.Hour

// at runs f with a clock that shows the given time. A second call with an earlier time is a clock that was set back.
func at(t *testing.T, now time.Time, f func(t *testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(now))
		f(t)
	})
}

// idleMember returns a member that has its certificates, and does not run.
func idleMember(t *testing.T) *node {
	n := &node{Config: Config{DataDir: t.TempDir(), Name: "a", CertLifetime: DefaultCertLifetime, Log: slog.New(slog.DiscardHandler)}}
	n.addresses.peerURL = url.URL{Scheme: "https", Host: "127.0.0.1:1"}
	expect.NoError(t, n.establishIdentity(t.Context()))
	expect.NoError(t, n.writePeerCertificate())
	return n
}

func TestARunningMemberReplacesWhatItSignedByAWrongClock(t *testing.T) {
	for name, sign := range map[string]func(*node) error{
		"a renewal":       func(n *node) error { return n.renew(t.Context()) },
		"a start of etcd": (*node).writePeerCertificate,
	} {
		for _, offset := range []time.Duration{twoMonths, -2 * twoMonths} {
			t.Run(name+" at "+offset.String(), func(t *testing.T) {
				n, now := idleMember(t), time.Now()
				at(t, now.Add(offset), func(t *testing.T) { expect.NoError(t, sign(n)) })
				at(t, now, func(t *testing.T) {
					go n.keepCertificate(t.Context())
					synctest.Wait()
				})
				if !pki.ValidAt(n.identity.credentials().Certificate, now) {
					t.Error("the node's certificate is not valid")
				}
				peer, err := tls.LoadX509KeyPair(n.peerFile("cert"), n.peerFile("key"))
				expect.NoError(t, err)
				if !pki.ValidAt(peer.Certificate[0], now) {
					t.Error("etcd's certificate is not valid")
				}
			})
		}
	}
}

func TestTheHTTPCertificateOfAWrongClockIsReplaced(t *testing.T) {
	issue := idleMember(t).httpIssuer("a.test")
	at(t, time.Now().Add(twoMonths), func(t *testing.T) {
		_, err := issue()
		expect.NoError(t, err)
	})
	served, err := issue()
	expect.NoError(t, err)
	if !pki.ValidAt(served.Certificate[0], time.Now()) {
		t.Error("the certificate is not valid")
	}
}

func TestAWorkerKeepsAValidCertificateFromALeaderWithAWrongClock(t *testing.T) {
	n := idleMember(t)
	keys, holder := n.identity.credentials(), n.identity.holder()
	holder.Worker = true
	issueAt := func(offset time.Duration) (issued *pb.Credentials) {
		at(t, time.Now().Add(offset), func(t *testing.T) {
			var err error
			issued, err = pki.Issue(keys, holder, DefaultCertLifetime)
			expect.NoError(t, err)
		})
		return issued
	}
	expect.NoError(t, n.acceptRenewal(issueAt(0)))
	for _, offset := range []time.Duration{twoMonths, -twoMonths, -2 * twoMonths} {
		if err := n.acceptRenewal(issueAt(offset)); !errors.Is(err, errIssuerClock) {
			t.Errorf("a leader that is off by %v is met with %v", offset, err)
		}
		if !pki.ValidAt(n.identity.credentials().Certificate, time.Now()) {
			t.Errorf("a leader that is off by %v has cost the worker its certificate", offset)
		}
	}
}

func TestTheStatusNamesAMemberWhoseClockIsOff(t *testing.T) {
	leader := found(t)
	b := leader.addMember(t, "b")
	member, _, _, _ := b.callers(t)
	list, err := etcdserverpb.NewClusterClient(leader.socket).MemberList(t.Context(), &etcdserverpb.MemberListRequest{})
	expect.NoError(t, err)
	report := &pb.MemberReport{}
	for _, m := range list.Members {
		if m.IsLearner {
			report.EtcdId, report.PeerUrl = m.ID, m.PeerURLs[0]
		} else {
			report.LeaderId = m.ID
		}
	}
	membership := pb.NewMembershipClient(leader.connect(t, member))
	expect.Eventually(t, "the warning", func() bool { // the member's own reports come in between
		report.Time = pb.Time(time.Now().Add(twoMonths + time.Hour))
		_, err := membership.CheckIn(t.Context(), report)
		expect.NoError(t, err)
		s, err := pb.NewControlClient(leader.socket).GetCluster(t.Context(), &pb.GetClusterRequest{})
		expect.NoError(t, err)
		return strings.Contains(s.String(), "the clock of node b is 60d ahead of the leader's")
	})
}
